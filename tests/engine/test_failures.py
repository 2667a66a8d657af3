"""A failing callback or sink must not end training or lose its records."""

import threading
import tracemalloc

import pytest

import stepwatch as sw
from stepwatch.api.callback import HOOKS
from tests.support import toy
from tests.support.callbacks import Keep, Trace
from tests.support.processes import python


def broken(base, method, **attributes):
    def fail(self, *args):
        raise RuntimeError("broken on purpose")

    return type("Broken", (base,), {method: fail, **attributes})()


ON_REQUEST = {"on_save", "on_checkpoint", "on_preempted"}
ON_REQUEST |= {"on_rollback", "on_after_rollback", "on_model_change"}


@pytest.mark.parametrize("hook", sorted({*HOOKS} - ON_REQUEST - {"on_before_start"}))
def test_a_monitor_that_raises_is_reported_once(run_dir, said, hook):
    toy.train(run_dir, epochs=2, callbacks=[broken(sw.Callback, hook)])
    assert len(toy.values(run_dir, "grad/norm")) == 24
    assert len(said()) == len(said(f"Broken.{hook} failed")) == 1
    assert toy.manifest(run_dir)["starts"][0]["callbacks"]["Broken"]["failures"] >= 1


@pytest.mark.parametrize("hook", sorted(ON_REQUEST))
def test_so_is_one_that_raises_in_a_save_a_rollback_or_a_preemption(run_dir, said, hook):
    class Asks(sw.Callback):
        def on_step_end(self, run):
            run.announce_model_change()
            (run.request_rollback if run.step < 3 else run.request_preemption)()

    callbacks = [broken(sw.Callback, hook), Asks(), sw.Rollback(), sw.Preemption(exit_code=None)]
    assert toy.train(run_dir, callbacks=callbacks).clock.step == 3
    assert len(said(f"Broken.{hook} failed")) == 1
    assert toy.checkpoints(run_dir) == ["ep0-ba3"]


def test_a_monitor_that_failed_to_start_is_only_closed(run_dir):
    trace = broken(Trace, "on_start")
    toy.train(run_dir, callbacks=[trace])
    assert trace.names(without=()) == ["close"]


@pytest.mark.parametrize(
    "hook", ["on_start", "on_gradients", "on_metrics", "on_stage_end", "on_close"]
)
def test_a_critical_callback_that_raises_is_loud_and_the_rest_still_close(run_dir, hook):
    trace = Trace()
    with pytest.raises(RuntimeError, match="broken on purpose"):
        toy.train(run_dir, callbacks=[trace, broken(sw.Callback, hook, critical=True)])
    assert trace.names()[-1] == "close"
    assert toy.manifest(run_dir)["starts"][0]["status"] == "crashed"
    assert not [thread for thread in threading.enumerate() if "stepwatch" in thread.name]


@pytest.mark.parametrize("method", ["open", "write", "flush", "close"])
def test_a_sink_that_raises_is_reported_once_and_disturbs_no_other(run_dir, said, method):
    keep = Keep()
    toy.train(run_dir, 20, sinks=[broken(sw.Sink, method), keep])
    assert [row.step for row in keep.rows] == list(range(1, 21))
    assert len(said()) == len(said("the sink Broken failed")) == 1


@pytest.mark.slow
def test_failing_monitors_and_blocked_sinks_do_not_grow_memory(run_dir, said):
    release = threading.Event()

    class Stuck(sw.Sink):
        queue_size = 16
        close_timeout_s = 0.1

        def write(self, row):
            release.wait()

    class Weigh(sw.Callback):
        def on_step_end(self, run):
            if run.step in (500, 2500):
                run.request_save()  # Empties the folder's own queue.

        def on_save(self, run):
            sizes.append(tracemalloc.get_traced_memory()[0])

    toy.train("warm-up", 1, callbacks=[sw.CheckpointSaver()])  # The first save imports a lot.
    sizes = []
    callbacks = [broken(sw.Callback, "on_step_end"), sw.GradMonitor(True), Weigh()]
    sinks = [Stuck(), broken(sw.Sink, "write", queue_size=16)]
    tracemalloc.start()
    try:
        toy.train(run_dir, 2500, callbacks=callbacks, sinks=sinks)
    finally:
        tracemalloc.stop()
        release.set()
        for thread in threading.enumerate():
            if thread.name == "stepwatch-Stuck":
                thread.join()

    # Keeping those 2,000 rows would take about 2 MB.
    assert sizes[1] - sizes[0] < 300_000
    assert len(sw.read_metrics(run_dir)) == 2500
    assert toy.manifest(run_dir)["starts"][0]["sinks"][0]["dropped"] == 2499
    assert len(said("Stuck cannot keep up")) == len(said("Stuck did not finish")) == 1


@pytest.mark.parametrize("closer_fails", [False, True])
def test_a_crash_keeps_every_metric_and_reraises_the_same_exception(run_dir, closer_fails):
    error, keep = ValueError("bad batch"), Keep()
    callbacks = [broken(sw.Callback, "on_close", critical=True)] * closer_fails
    model, watch = toy.watch(run_dir, sinks=[keep], callbacks=callbacks)
    with pytest.raises(ValueError, match="bad batch") as raised, watch:
        for batch in watch.batches(toy.batches(12)):
            watch.log({"seen": 1})
            if watch.clock.step == 8:
                raise error
            watch.backward(model(*batch))
            watch.step()

    assert raised.value is error
    assert (error.__context__, error.__cause__, vars(error)) == (None, None, {})
    assert list(toy.series(run_dir, "grad/norm")) == list(range(1, 9))
    assert list(toy.series(run_dir, "seen")) == list(range(1, 10))
    (incident,) = sw.read_incidents(run_dir)
    assert list(incident) == ["step", "time", "kind", "rank", "action", "message", "evidence"]
    assert (incident["kind"], incident["step"], incident["rank"]) == ("crash", 9, 0)
    assert "ValueError: bad batch" in incident["message"]
    assert "raise error" in incident["evidence"]["traceback"]
    assert [each.kind for each in keep.incidents] == ["crash"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_interruption_is_no_crash(run_dir, error):
    model, watch = toy.watch(run_dir)
    with pytest.raises(error), watch:
        watch.backward(model(*toy.batches(1)[0]))
        watch.step()
        raise error
    assert (len(sw.read_metrics(run_dir)), sw.read_incidents(run_dir)) == (1, [])
    assert toy.manifest(run_dir)["starts"][0]["status"] == "interrupted"


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "kinds"), [("pass", []), ("1 / 0", ["crash"])])
def test_a_watch_that_is_never_closed_is_flushed_at_exit(run_dir, ending, kinds):
    script = f"""
from tests.support import toy
model, watch = toy.watch({str(run_dir)!r})
for batch in watch.batches(toy.batches(3)):
    watch.backward(model(*batch))
    watch.step()
{ending}
"""
    python("-c", script, check=False)
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3]
    assert [incident["kind"] for incident in sw.read_incidents(run_dir)] == kinds
