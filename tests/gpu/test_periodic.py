import gc
import os
from collections import Counter

import pynvml
import pytest

import stepwatch as sw
from stepwatch.gpu import driver
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.hosts.job import Job, dataset
from tests.support.processes import wait_until


class Moments(sw.EmptyCache):
    def __post_init__(self):
        self.turns = []

    def _act(self, run, turn):
        self.turns.append(turn)
        super()._act(run, turn)


def test_a_schedule_counts_steps_and_a_validation_goes_with_its_step(host, run_dir, cuda):
    callback = Moments(3)
    host.run(Job(accumulate=2, evaluate_every=2), run_dir, callbacks=[callback])
    assert callback.turns == ["step3", "step6", "step6-validation"]
    assert cuda.emptied == 3 + host.__name__.endswith("lightning")  # It does so itself at the end.


def test_in_the_other_stages_it_counts_batches(run_dir, cuda):
    from tests.support.hosts import huggingface, lightning

    callback = Moments(2)
    trainer = lightning.trainer_for(Job(evaluate_every=2), "root")
    handle = sw.attach(trainer, run_dir=run_dir, callbacks=[callback], sinks=[])
    for stage in (trainer.validate, trainer.test, trainer.predict):
        stage(lightning.model_for(Job()))
    handle.detach()
    trainer = huggingface.trainer_for(Job(), "out")
    sw.attach(trainer, run_dir=run_dir, callbacks=[callback], sinks=[])
    trainer.predict(dataset())

    stages = ["validation", "test", "predict", "predict"]
    assert callback.turns == [f"{stage}-batch{number}" for stage in stages for number in (2, 4)]


def test_garbage_is_collected_on_the_due_steps_only(host, run_dir):
    class Collections(sw.Callback):
        def on_start(self, run):
            self.note = lambda phase, info: phase == "stop" and seen.update([run.step])

        def on_step_start(self, run):
            if run.step == 1:
                gc.callbacks.append(self.note)
            for _ in range(3000):
                (cycle := []).append(cycle)

        def on_step_end(self, run):
            if run.step == 7:
                gc.callbacks.remove(self.note)

    seen = Counter()
    host.run(Job(steps=7), run_dir, callbacks=[sw.GarbageCollector(3), Collections()])
    assert seen == {3: 1, 6: 1}
    assert gc.isenabled()


def test_evaluations_and_forked_workers_keep_collecting(run_dir):
    model, watch = toy.watch(run_dir, callbacks=[sw.GarbageCollector()])
    with watch:
        for batch in watch.batches(toy.batches(2)):
            assert not gc.isenabled()
            if not (child := os.fork()):
                os._exit(gc.isenabled())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
            watch.backward(model(*batch))
            watch.step()
            with watch.evaluating():
                assert gc.isenabled()


def two_more_samples(nvml):
    count = nvml.samples
    wait_until(lambda: nvml.samples > count + 2)


def test_gpu_metrics_are_in_their_units_and_a_brief_throttle_is_not_missed(run_dir, nvml):
    def throttle(run):
        nvml.throttle = pynvml.nvmlClocksEventReasonHwThermalSlowdown
        two_more_samples(nvml)

    callbacks = [sw.GpuMonitor(interval=0.01), At(1, lambda _: two_more_samples(nvml))]
    state = toy.train(run_dir, 3, callbacks=[*callbacks, At(2, throttle)]).state_dict()

    first = sw.read_metrics(run_dir)[0]
    expected = {"utilization": 0.87, "power_w": 312.5, "temperature_c": 71, "sm_clock_mhz": 1980}
    assert {name: first[f"gpu/{name}"] for name in expected} == expected
    assert toy.values(run_dir, "gpu/throttle/hardware_thermal") == [0, 1, 0]
    assert toy.values(run_dir, "gpu/throttle/power_cap") == [0, 0, 0]
    assert nvml.users == 0

    resumed = [sw.GpuMonitor(interval=0.01), At(4, lambda _: two_more_samples(nvml))]
    toy.train(run_dir, 4, callbacks=resumed, state=state)
    energy = toy.values(run_dir, "gpu/energy_j")
    assert 2 <= energy[0] < energy[2] < energy[3] <= 2 * nvml.samples


def test_the_throttle_bits_are_nvmls():
    names = ["SwPowerCap", "HwSlowdown", "SwThermalSlowdown", "HwThermalSlowdown"]
    bits = [getattr(pynvml, f"nvmlClocksEventReason{n}") for n in [*names, "HwPowerBrakeSlowdown"]]
    assert list(driver._THROTTLE_REASONS.values()) == bits


@pytest.mark.slow
def test_training_does_not_wait_for_a_slow_driver_and_logs_no_guess(run_dir, nvml):
    nvml.delay_s, samples_meanwhile = 1.5, []
    last = At(20, lambda _: samples_meanwhile.append(nvml.samples))
    toy.train(run_dir, 20, callbacks=[sw.GpuMonitor(), last])
    assert samples_meanwhile[0] < 19
    assert "gpu/power_w" not in sw.read_metrics(run_dir)[0]
    wait_until(lambda: nvml.users == 0)


@pytest.mark.parametrize("missing", ["GetPowerUsage", "GetCurrentClocksEventReasons"])
def test_what_a_device_does_not_report_is_left_out(run_dir, nvml, missing):
    nvml.missing.add(f"nvmlDevice{missing}")
    callbacks = [sw.GpuMonitor(interval=0.01), At(1, lambda _: two_more_samples(nvml))]
    toy.train(run_dir, 1, callbacks=callbacks)
    (row,) = sw.read_metrics(run_dir)
    assert ("gpu/power_w" in row) == (missing != "GetPowerUsage")
    assert "gpu/throttle/power_cap" in row
