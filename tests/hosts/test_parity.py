"""The same job and the same callbacks mean the same in every trainer."""

import copy
import math
import weakref

import pytest
import torch

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Ask, Due, Heard, Trace
from tests.support.hosts import HOSTS, OBSERVED, TRAINERS, WAYS, loop, params
from tests.support.hosts.job import Job, TinyLM
from tests.support.hosts.reference import assert_rows, comparable_rows, expected_rows

CONFIG = {"callbacks": {"grad_monitor": {"log_layer_grad_norms": True}}}
JOBS = {
    "plain": {},
    "accumulating": {"accumulate": 4},
    "not clipping": {"clip": None, "fused": True},
    "compiled": {"compiled": True},
    "bf16": {"accumulate": 2, "precision": "bf16"},
    "scaler": {"accumulate": 2, "precision": "fp16"},
    "fused under a scaler": {"accumulate": 2, "precision": "fp16", "fused": True, "clip": None},
}


@pytest.fixture(params=HOSTS.params + WAYS.params)
def way(request):
    return request.param


@pytest.fixture
def host(way):
    return HOSTS[way]


@pytest.fixture
def trainer(way):
    return HOSTS[way]


def only(*names):
    return pytest.mark.parametrize("way", params(*names))


def all_but(*parts):
    names = [*HOSTS.names, *WAYS.names]
    return only(*(name for name in names if not any(part in name for part in parts)))


def sees_steps_late(way):
    """It learns of a step, and of how the loop clips, only from the loop's own calls."""
    return way in OBSERVED or way == "lightning.manual"


@pytest.mark.parametrize("clip", [0.01, None])
@all_but("deepspeed")
def test_no_gradient_outlives_its_step(trainer, run_dir, clip):
    class Notes(sw.Callback):
        critical = True

        @sw.read_only
        def on_before_update(self, run):
            gradients.append(weakref.ref(run.model.up.weight.grad))
            if run.step == 3:
                run.request_skip("a test")

        def on_batch_end(self, run):
            alive.extend(each() is not None for each in gradients)

    gradients, alive = [], []
    trainer.run(Job(steps=5, clip=clip), run_dir, callbacks=[Notes()])
    assert alive == [False] * 10


@pytest.mark.parametrize("case", JOBS)
@all_but("loop", "deepspeed")
def test_loss_norms_rate_and_counts_agree(way, trainer, tmp_path, case, said):
    job = Job(**JOBS[case])
    for name, host in (("loop", loop), ("trainer", trainer)):
        host.run(job, tmp_path / name, config=CONFIG)
        # Whether compiled code clips does not show from outside it.
        unknown = ["grad/clipped"] * (
            (name, way, case) == ("trainer", "lightning.manual", "compiled")
        )
        exact = 1e-4 if unknown else 1e-5  # A compiled optimizer rounds differently.
        assert_rows(tmp_path / name, comparable_rows(tmp_path / "loop"), exact, unknown)
        # Half precision is only close to float64, but a scale or a clip would be far off.
        rel = exact if job.precision == "32" else 0.2
        assert_rows(tmp_path / name, expected_rows(job), rel, unknown)
    assert len(said()) == len(said("grad/clipped is not logged")) == len(unknown)
    assert not job.clip or set(toy.values(tmp_path / "loop", "grad/clipped")) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("case", JOBS)
@all_but("loop", "deepspeed")
def test_monitors_leave_the_weights_bit_identical(trainer, run_dir, case):
    job = Job(steps=10, dropout=0.2, evaluate_every=3, **JOBS[case])
    bare = trainer.run(job, run_dir, attach=False).model
    rng = torch.get_rng_state()
    monitors = [sw.GradMonitor(True), sw.SpeedMonitor(peak_flops=1e12)]
    assert toy.same_weights(trainer.run(job, run_dir, callbacks=monitors).model, bare)
    assert torch.equal(torch.get_rng_state(), rng)
    assert len(toy.values(run_dir, "grad/norm")) == 10


@all_but("loop")
def test_events_come_in_the_same_order(trainer, tmp_path):
    job = Job(accumulate=2, evaluate_every=3)
    expected, seen = Trace(), Trace()
    loop.run(job, tmp_path / "loop", callbacks=[expected])
    trainer.run(job, tmp_path / "trainer", callbacks=[seen])

    def without_evaluation_batches(trace):
        return [e for e in trace.events if e[1] == "train" or not e[0].startswith("batch")]

    assert without_evaluation_batches(seen) == without_evaluation_batches(expected)
    assert ("batch_end", "validation", 3) in seen.events


def test_evaluation_metrics_reach_callbacks_and_the_folder(host, run_dir, tmp_path):
    job, heard = Job(evaluate_every=2), Heard()
    loop.run(job, tmp_path / "loop")
    host.run(job, run_dir, callbacks=[heard])
    losses = toy.series(run_dir, "eval/loss")
    assert list(losses) == [2, 4, 6]
    assert losses == pytest.approx(toy.series(tmp_path / "loop", "eval/loss"), rel=1e-5)
    assert {step: row["eval/loss"] for step, _, row in heard.rows if "eval/loss" in row} == losses


@pytest.mark.parametrize("case", ["accumulating", "scaler", "fused under a scaler"])
@all_but("deepspeed")
def test_callbacks_see_the_gradients_themselves_unscaled_and_unclipped(host, run_dir, case):
    class Look(sw.Callback):
        def on_gradients(self, run):
            run.log({"seen": toy.norm64(each.grad for each in run.model.parameters())})

    job = Job(**JOBS[case])
    host.run(job, run_dir, callbacks=[Look()])
    seen = toy.values(run_dir, "seen")
    assert seen == pytest.approx(toy.values(run_dir, "grad/norm"), rel=1e-6)
    assert seen == pytest.approx([row["grad/norm"] for row in expected_rows(job)], rel=0.02)


@pytest.mark.parametrize("case", ["accumulating", "not clipping", "scaler", "fused under a scaler"])
@pytest.mark.parametrize("hook", ["on_batch_start", "on_before_update"])
@all_but("deepspeed")
def test_a_skip_leaves_weights_and_optimizer_alone(way, host, run_dir, case, hook):
    class Skipper(sw.Callback):
        def on_step_end(self, run):
            states.append(
                copy.deepcopy([run.model.state_dict(), run.optimizers[0].state_dict()["state"]])
            )

    setattr(Skipper, hook, lambda self, run, *_: run.step == 2 and run.request_skip())
    states = []
    host.run(Job(steps=3, **JOBS[case]), run_dir, callbacks=[Skipper()])
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    assert not torch.equal(states[2][0]["gain"], states[1][0]["gain"])
    assert toy.values(run_dir, "guard/skipped") == [0, 1, 0]
    # Under a scaler, Accelerate's own loop holds its scheduler back, as after an overflow.
    last = 0.045 if way == "accelerate.observed" and "scaler" in case else 0.0405
    assert toy.values(run_dir, "lr/group0") == pytest.approx([0.05, 0.045, last])


def test_a_stop_in_mid_accumulation_waits_for_the_boundary(host, run_dir):
    host.run(Job(accumulate=4), run_dir, callbacks=[Ask("stop", 3, "on_batch_start")])
    assert toy.series(run_dir, "train/samples") == {1: 8, 2: 16, 3: 24}
    assert toy.manifest(run_dir)["starts"][0]["status"] == "stopped"


def test_a_stop_on_an_evaluations_metrics_takes_no_further_step(host, run_dir):
    class Stopper(sw.Callback):
        def on_metrics(self, run, step, metrics):
            if "eval/loss" in metrics:
                run.request_stop()

    host.run(Job(evaluate_every=2), run_dir, callbacks=[Stopper()])
    assert list(toy.series(run_dir, "train/loss")) == [1, 2]


@all_but("loop")
def test_a_replaced_loss_and_a_scaled_learning_rate_train_the_same_model(way, trainer, tmp_path):
    class Meddler(sw.Callback):
        def on_loss(self, run, loss):
            return loss + run.model.gain.square().sum()

        def on_step_end(self, run):
            run.host.learning_rates.scale(0.5)

    job = Job(accumulate=1 if sees_steps_late(way) else 2)
    expected = loop.run(job, tmp_path / "loop", callbacks=[Meddler()]).model
    model = trainer.run(job, tmp_path / "trainer", callbacks=[Meddler()]).model
    assert_rows(tmp_path / "trainer", comparable_rows(tmp_path / "loop"))
    first = toy.values(tmp_path / "trainer", "train/loss")[0]
    assert first == pytest.approx(expected_rows(job)[0]["train/loss"] + 1)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_nan_loss_is_logged_as_nan(host, run_dir):
    model = host.Model()
    model.gain.data.fill_(math.nan)
    host.run(Job(steps=1), run_dir, model=model)
    assert math.isnan(toy.values(run_dir, "train/loss")[0])


def test_schedules_pick_the_same_steps(host, run_dir):
    dues = [Due("1ep"), Due("20sp"), Due("0.5dur")]
    host.run(Job(steps=10, accumulate=2), run_dir, callbacks=dues)
    assert [due.steps for due in dues] == [[4, 8], [3, 5, 8, 10], [5, 10]]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_throughput_ignores_accumulation_padding_and_evaluation(
    host, run_dir, fake_time, accumulate
):
    class Slow(sw.Callback):
        def on_batch_end(self, run):
            fake_time.sleep(1 / accumulate if run.stage == "train" else 100)

    job = Job(accumulate=accumulate, evaluate_every=2)
    host.run(job, run_dir, callbacks=[Slow(), sw.SpeedMonitor(window_size=1)])
    totals = [0, *(row["train/tokens"] for row in expected_rows(job))]
    assert toy.values(run_dir, "speed/samples_per_s") == pytest.approx([8] * 6)
    assert toy.values(run_dir, "speed/padded_tokens_per_s") == pytest.approx([48] * 6)
    assert toy.values(run_dir, "speed/tokens_per_s") == pytest.approx(
        torch.tensor(totals).diff().tolist()
    )
    assert toy.values(run_dir, "time/eta_s") == pytest.approx([5, 4, 3, 2, 1, 0])


def test_data_wait_is_the_time_spent_in_the_loader(host, run_dir, fake_time, monkeypatch):
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
    fetch = fetcher.fetch
    monkeypatch.setattr(
        fetcher, "fetch", lambda *args: fake_time.sleep(len(args[1])) or fetch(*args)
    )
    host.run(Job(steps=4, accumulate=2), run_dir)
    assert sum(toy.values(run_dir, "speed/data_wait_s")) == 32
    assert toy.values(run_dir, "speed/data_wait_s")[1] == 8


@pytest.mark.parametrize("precision", ["32", "bf16"])
@all_but("deepspeed")
def test_counted_flops_are_the_same(way, host, run_dir, fake_time, precision, said):
    class Slow(sw.Callback):
        def on_gradients(self, run):
            fake_time.sleep(1)

    job = Job(steps=2 if way in OBSERVED else 1, accumulate=2, precision=precision)
    host.run(job, run_dir, callbacks=[Slow(), sw.SpeedMonitor(window_size=1, peak_flops=1e6)])
    multiplied = sum(each.numel() for each in TinyLM().parameters() if each.ndim == 2)
    totals = [0, *(row["train/tokens"] for row in expected_rows(job))]
    tokens = totals[-1] - totals[-2]
    assert (toy.values(run_dir, "speed/mfu"), said()) == (
        pytest.approx([6 * multiplied * tokens / 1e6]),
        [],
    )


@all_but("deepspeed")
def test_clipping_shares_the_monitors_norm_pass(way, host, run_dir, monkeypatch):
    passes = toy.count_norm_passes(monkeypatch)
    host.run(Job(), run_dir)
    assert len(passes) - sees_steps_late(way) == len(toy.values(run_dir, "grad/norm")) == 6


def test_an_exception_closes_the_run_and_comes_out_unchanged(host, run_dir):
    error, trace, model = OSError("the disk is gone"), Trace(), host.Model()

    def fail(*_):
        if len(trace.steps("step_end")) == 3:
            raise error

    model.up.register_forward_hook(fail)
    with pytest.raises(OSError, match="the disk is gone") as raised:
        host.run(Job(), run_dir, model=model, callbacks=[trace])
    assert raised.value is error
    assert trace.names().count("close") == 1
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3]
    assert [(each["kind"], each["step"]) for each in sw.read_incidents(run_dir)] == [("crash", 4)]


@all_but("observed", "deepspeed.watched")
def test_two_callbacks_of_a_class_get_their_own_state_back(host, run_dir):
    class Odd(Due):
        """State that JSON cannot hold."""

        def state_dict(self):
            return {"steps": torch.tensor(self.steps), 7: (math.inf,)}

        def load_state_dict(self, state):
            assert state[7] == (math.inf,)
            self.steps = state["steps"].tolist()

    first = host.run(Job(steps=4), run_dir, callbacks=[Due(2), Due(3), Odd(2)], saves=True)
    dues = [Due(2), Due(3), Odd(2)]
    host.run(Job(steps=7), run_dir, callbacks=dues, checkpoint=first.checkpoint())
    assert [due.steps for due in dues] == [[2, 4, 6], [3, 6], [2, 4, 6]]
    assert toy.values(run_dir, "train/samples") == [8, 16, 24, 32, 40, 48, 56]
    assert [start["step"] for start in toy.manifest(run_dir)["starts"]] == [0, 4]


@only(*TRAINERS.names, "lightning.manual", "deepspeed.trainer")
def test_a_checkpoint_from_before_stepwatch_resumes_on_the_trainers_step(trainer, run_dir, said):
    checkpoint = trainer.run(Job(steps=5), run_dir, attach=False, saves=True).checkpoint()
    trainer.run(Job(steps=7), run_dir, checkpoint=checkpoint, callbacks=[due := Due("1ep")])
    assert (list(toy.series(run_dir, "train/loss")), due.steps) == ([6, 7], [])
    assert len(said("starts at step 5 with no stepwatch state")) == 1


def test_an_object_that_is_not_a_trainer_is_refused():
    with pytest.raises(sw.UnsupportedError, match=r"got TinyLM.*stepwatch\.Watch"):
        sw.attach(TinyLM())
