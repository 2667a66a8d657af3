"""Time is faked, so that every rate has one right value. So are the names of GPUs."""

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.backends.torch.device import TorchDevice
from stepwatch.demo.model import ByteTransformer
from stepwatch.monitors.mfu import peak_flops
from tests.support import toy


def padded(rows):
    """Each row has 10 positions, of which 6 are tokens."""
    mask = (torch.arange(10) < 6).expand(rows, 10).long()
    return {"input_ids": torch.ones(rows, 10, dtype=torch.long), "attention_mask": mask}


@pytest.fixture
def timed(run_dir, fake_time):
    """A run in which loading takes 0.025 s a row, and computing 0.1 s."""

    def run(steps, *, rows=8, state=None, after_step=None, autocast=False, monitor=None, **options):
        def loader():
            while True:
                fake_time.sleep(0.025 * rows)
                yield padded(rows)

        callbacks = [sw.SpeedMonitor(**(monitor or {}))]
        model, watch = toy.watch(run_dir, nn.Embedding(2, 1), callbacks=callbacks, **options)
        if state:
            watch.load_state_dict(state)
        with watch:
            for batch in watch.batches(loader(), steps=steps):
                fake_time.sleep(0.1 * rows)
                with torch.autocast("cpu", enabled=autocast):
                    watch.backward(model(batch["input_ids"]).sum())
                watch.step()
                if after_step:
                    after_step(watch)
        return watch

    return run


@pytest.mark.parametrize(("rows", "accumulate"), [(8, 1), (2, 4)])
def test_rates_ignore_accumulation_padding_and_pauses(timed, run_dir, fake_time, rows, accumulate):
    def pause(watch):
        if watch.clock.step == 3 and not pauses:
            for context in (watch.evaluating(), watch.saving()):
                with context:
                    pauses.append(fake_time.sleep(50))

    pauses = []
    timed(6, rows=rows, accumulate=accumulate, after_step=pause)
    for row in sw.read_metrics(run_dir):
        step = row["step"]
        assert {
            key: row[key] for key in row if key.startswith(("speed/", "time/"))
        } == pytest.approx(
            {
                "speed/step_s": 1.0,
                "speed/data_wait_s": 0.2,
                "speed/samples_per_s": 8,
                "speed/tokens_per_s": 48,
                "speed/padded_tokens_per_s": 80,
                "time/train_s": step,
                "time/elapsed_s": step + 100 * (step > 3),
                "time/eta_s": 6 - step,
                **({"time/evaluation_s": 50, "time/saving_s": 50} if step == 4 else {}),
            }
        )
        assert (row["train/samples"], row["train/tokens"]) == (8 * step, 48 * step)


def test_rates_and_elapsed_time_are_right_after_a_resume(timed, run_dir, fake_time):
    state = timed(100).state_dict()
    fake_time.sleep(3600)
    timed(102, state=state)
    row = sw.read_metrics(run_dir)[100]
    expected = {
        "speed/tokens_per_s": 48,
        "time/elapsed_s": 121,  # Replaying the loader took 20 s.
        "time/train_s": 101,
        "time/eta_s": 1,
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert row["train/tokens"] == 48 * 101


def test_the_window_forgets_a_slow_step(timed, run_dir, fake_time):
    timed(
        8, monitor={"window_size": 3}, after_step=lambda w: fake_time.sleep(3 * (w.clock.step == 4))
    )
    assert toy.values(run_dir, "speed/samples_per_s") == pytest.approx([8, 8, 8, 8, 4, 4, 4, 8])


def test_a_slow_first_step_stays_out_of_later_rates(run_dir, fake_time):
    model, watch = toy.watch(run_dir)
    with watch:
        for batch in watch.batches(toy.batches(4), epochs=2):
            fake_time.sleep(1 if watch.clock.step else 100)
            watch.backward(model(*batch))
            watch.step()
    assert toy.values(run_dir, "time/eta_s") == pytest.approx([700, 6, 5, 4, 3, 2, 1, 0])


def test_the_user_can_say_how_to_count(timed, run_dir):
    counters = {"count_samples": "builtins:len", "count_tokens": lambda batch: torch.tensor(7)}
    clock = timed(3, monitor=counters).clock
    assert (clock.samples, clock.tokens) == (6, 21)
    assert toy.values(run_dir, "speed/tokens_per_s") == pytest.approx([7, 7, 7])


def test_a_counter_that_fails_leaves_its_rate_out(timed, run_dir, said):
    timed(3, monitor={"count_tokens": lambda batch: batch["missing"]})
    assert toy.values(run_dir, "speed/tokens_per_s") == []
    assert len(toy.values(run_dir, "speed/samples_per_s")) == 3
    assert len(said("count_tokens failed (KeyError")) == 1


@pytest.mark.parametrize(
    ("flops", "mfu"), [({"flops_per_token": 10}, 0.48), ({"flops_per_sample": 25}, 0.2)]
)
def test_mfu_from_the_users_figures(timed, run_dir, flops, mfu):
    timed(2, monitor={**flops, "peak_flops": 1000})
    assert toy.values(run_dir, "speed/mfu") == pytest.approx([mfu, mfu])


def test_mfu_above_1_is_called_out(timed, said):
    timed(3, monitor={"flops_per_token": 100, "peak_flops": 1000})
    assert len(said("speed/mfu is above 1")) == 1


@pytest.mark.parametrize(
    ("device", "autocast", "mfu"),
    [("NVIDIA A100-SXM4-80GB", True, [48 / 312] * 3), ("NVIDIA A100", False, []), ("Z9", True, [])],
)
def test_the_peak_depends_on_device_and_dtype(
    timed, run_dir, monkeypatch, said, device, autocast, mfu
):
    monkeypatch.setattr(TorchDevice, "name", device)
    timed(3, autocast=autocast, monitor={"flops_per_token": 1e12})
    assert toy.values(run_dir, "speed/mfu") == pytest.approx(mfu)
    assert len(said("no peak is known")) == (not mfu)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 181),
        ("NVIDIA L40S", 362),
        ("NVIDIA A10", 125),
        ("NVIDIA A100-PCIE-40GB", 312),
        ("NVIDIA A10G", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("Tesla T4", None),
    ],
)
def test_peaks_match_whole_words(name, tflops):
    assert peak_flops(name, "bfloat16") == (tflops and tflops * 1e12)


def test_counted_flops_match_a_count_by_hand(run_dir, fake_time):
    layers, width, length, rows = 2, 16, 8, 3
    model = ByteTransformer(layers=layers, width=width, context=length)
    calls = []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    text = torch.randint(256, (rows, length))
    _, watch = toy.watch(run_dir, model, callbacks=[sw.SpeedMonitor(peak_flops=1e9)], accumulate=2)
    with watch:
        for batch in watch.batches([(text, text)] * 4):
            fake_time.sleep(0.5)
            watch.backward(model(*batch))
            watch.step()

    weights = layers * 12 * width**2 + 256 * width
    # Attention is 2 products forward and 5 backward, one of which recomputes the scores.
    per_token = 6 * weights + layers * 7 * 2 * length * width
    assert toy.values(run_dir, "speed/flops_per_s") == pytest.approx(
        [per_token * 2 * rows * length] * 2
    )
    assert len(calls) == 4


def test_a_model_that_cannot_be_counted_trains_on_without_mfu(run_dir, said):
    class Branching(toy.Regressor):
        def forward(self, x, y):
            return super().forward(x, y) * (2 if x.sum() > 0 else 1)

    toy.train(run_dir, 3, model=Branching(), callbacks=[sw.SpeedMonitor(peak_flops=1e9)])
    assert len(said()) == len(said("counting FLOPs failed")) == 1
    assert (len(toy.values(run_dir, "speed/step_s")), toy.values(run_dir, "speed/mfu")) == (3, [])


@pytest.mark.parametrize("knows_wrapper", [True, False])
def test_a_model_that_was_compiled_and_called_before_the_run(run_dir, said, knows_wrapper):
    """Hooks added inside it now would never fire."""
    model = toy.Regressor()
    compiled = torch.compile(model, backend="eager")
    compiled(*toy.batches(1)[0])
    monitor = sw.SpeedMonitor(peak_flops=1e12)
    with toy.watch(run_dir, compiled if knows_wrapper else model, callbacks=[monitor])[1] as watch:
        for batch in watch.batches(toy.batches(3)):
            watch.backward(compiled(*batch))
            watch.step()
    assert len(toy.values(run_dir, "grad/norm")) == 3
    assert len(toy.values(run_dir, "speed/mfu")) == 3 * knows_wrapper
    assert len(said("no call of the model was seen")) == (not knows_wrapper)
