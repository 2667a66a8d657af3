"""One curve, as different programs log it, and logs that hold more than one."""

import json
import math
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

import stepwatch as sw
from stepwatch.replay.columns import Columns
from stepwatch.replay.curves import read_curve
from tests.replay.test_replay import replay, written
from tests.support import toy

STEPS, LOSSES = [10, 20, 30, 40], [4.5, 3.25, 2.5, 1.75]
LINES = {
    "nanoGPT": "iter {step}: loss {loss:.4f}, time 2968.37ms, mfu 22.68%",
    "llm.c": "step {step:4}/19560 | loss {loss} (+0.1z)| norm 0.5 (-1.2z)| lr 1.00e-03 | 9.1 ms",
    "Megatron": " [2025-01-01 10:00:00] iteration {step:6}/  1000 | consumed samples: 80 | "
    "learning rate: 1.000000E-03 | global batch size: 8 | lm loss: {loss:E} | loss scale: 1.0 | "
    "grad norm: 0.500 | number of nan iterations:   0 |",
    "torchtitan": "[rank0]:12:00:01,123 - INFO - \x1b[36mstep: {step:2}  \x1b[32mloss:  {loss}  "
    "grad_norm:  0.5  memory: 1.2GiB(1.5%)  tps: 12,345",
    "MMEngine": "01/01 10:00:00 - INFO - Epoch(train) [1][{step:3}/500]  lr: 1.0000e-03  "
    "eta: 1:02:03  time: 0.4  grad_norm: 0.5  loss: {loss}  loss_cls: 0.1",
    "timm": "Train: 0 [{step:4}/1251 (  4%)]  Loss: {loss} (9.0)  Time: 0.3s,  LR: 1.000e-03",
    "YOLOX": "epoch: 1/300, iter: {step}/70, mem: 9Mb, total_loss: {loss}, iou_loss: 0.2",
    "tqdm": "Epoch 0: 10%|#  | {step}/100 [00:01<00:09, 9.9it/s, loss=9]\r"
    "Epoch 0: 10%|#  | {step}/100 [00:01<00:09, 9.9it/s, loss={loss}]",
    "a dict": "{{'loss': '{loss}', 'grad_norm': '0.5', 'learning_rate': '0.001', 'step': {step}}}",
    "JSON Lines": '{{"mode": "train", "iter": {step}, "lr": 0.001, "bag_loss": 1, "loss": {loss}}}',
    "nested": '{{"_step": {step}, "train": {{"loss": {loss}, "grad_norm": 0.5}}}}',
}


def lines(form, losses=LOSSES, steps=STEPS):
    pairs = zip(steps, losses, strict=True)
    return "".join(form.format(step=step, loss=loss) + "\n" for step, loss in pairs)


def losses_of(path, chosen=None, **options):
    points = read_curve(path, chosen or Columns(), **options).points
    return {each.step: each.loss for each in points if each.loss is not None}


def result(*arguments):
    return json.loads(replay(*arguments, "--json").stdout)


TRUTH = dict(zip(STEPS, LOSSES, strict=True))


@pytest.mark.parametrize("name", LINES)
def test_common_lines_are_read_unaided(name):
    form = LINES[name]
    banner = "" if form.startswith('{{"') else "Loading 3 shards, max steps: 100\n"
    points = read_curve(written(banner + lines(form), "train.log"), Columns()).points
    norm = 0.5 if "norm" in form else None
    rate = 1e-3 if any(word in form.lower() for word in ("lr", "learning")) else None
    assert [each[:4] for each in points] == [(*each, norm, rate) for each in TRUTH.items()]


def test_evaluations_in_a_text_log_keep_apart_from_training():
    text = lines(LINES["nanoGPT"]) + "step 40: train loss 9.0, val loss 2.5\nTest set: loss: 7.0\n"
    curve = read_curve(written(text.replace("Test set: loss: 7.0\n", ""), "a.txt"), Columns())
    assert (curve.points[-1].loss, curve.points[-1].eval_loss) == (1.75, 2.5)
    assert losses_of(written(text, "b.txt")) == TRUTH


@pytest.mark.parametrize("name", ["Epoch {epoch}", "Training"])
def test_bars_of_evaluations_are_no_training(name):
    bar = "\r{}: 50%|## | {}/2 [00:01<00:01, 1.0it/s, loss={}]".format
    text = "".join(
        bar(name.format(epoch=epoch), 1, first)
        + bar(name.format(epoch=epoch), 2, second)
        + f"\n{bar('Validating', 1, 9)}{bar('Validating', 2, 7)}\n"
        for epoch, (first, second) in enumerate([LOSSES[:2], LOSSES[2:]])
    )
    points = read_curve(written(text, "train.log"), Columns()).points
    assert [(each.loss, each.eval_loss) for each in points] == list(
        zip(LOSSES, [None, 7] * 2, strict=True)
    )


@pytest.mark.parametrize(
    "line",
    [
        "Test: [  48/48]  Time: 0.1 (0.2)  Loss:  0.500 ( 2.500)  Acc@1: 80.0",
        " validation loss at iteration 40 | lm loss value: 2.500000E+00 | lm loss PPL: 1.2E+01 |",
        "Test set: Average loss: 2.5000, Accuracy: 9000/10000 (90%)",
    ],
)
def test_an_evaluations_own_line_gives_its_average(line):
    path = written(f"{lines(LINES['nanoGPT'])}{line}\n", "train.log")
    assert read_curve(path, Columns()).points[-1][:2] == (40, 1.75)
    assert read_curve(path, Columns()).points[-1].eval_loss == 2.5


def test_event_folders_of_one_runs_splits_belong_together():
    with SummaryWriter("events") as writer:
        for epoch, (step, loss) in enumerate(TRUTH.items()):
            writer.add_scalars("loss", {"train": loss}, step)
            writer.add_scalars("loss", {"val": 2 * loss}, epoch)
    points = read_curve(Path("events"), Columns()).points
    found = [(each.step, each.loss, each.eval_loss) for each in points if each.loss]
    assert found == [(step, loss, 2 * loss) for step, loss in TRUTH.items()]


def test_other_lines_are_read_by_a_pattern():
    path = written(lines("#{step} L~{loss}"), "train.log")
    assert "--pattern" in replay(path).stderr
    assert losses_of(path, pattern=r"#(?P<step>\d+) L~(?P<loss>\S+)") == TRUTH
    for pattern, error in [
        ("(", "not a regular"),
        ("L", "named loss"),
        ("x(?P<loss>.)", "no line"),
    ]:
        assert error in replay(path, "--pattern", pattern).stderr


def test_a_long_table_is_read_by_its_keys():
    rows = lines("a,loss,{loss},{step},0") + lines("a,learning_rate,0.001,{step},0")
    path = written("run_id,key,value,step,timestamp\n" + rows)
    assert [each[:4] for each in read_curve(path, Columns()).points][-1] == (40, 1.75, None, 1e-3)
    assert "valid: learning_rate, loss" in replay(path, "--loss", "value").stderr
    one_metric = written("key,value,step\n" + lines("nll,{loss},{step}"))
    assert losses_of(one_metric, Columns(loss="value")) == TRUTH


def test_event_files_are_read_and_their_runs_kept_apart():
    for name, factor in [("a", 1), ("b", 2)]:
        with SummaryWriter(f"events/{name}") as writer:
            writer.add_text("note", "text")
            for step, loss in TRUTH.items():
                writer.add_scalar("Loss/train", factor * loss, step)
                writer.add_scalar("Loss/val", 1.0, step)
    (file,) = Path("events/a").iterdir()
    assert losses_of(file) == losses_of(file.parent) == losses_of(Path("events"), run="a") == TRUTH
    assert read_curve(file, Columns()).columns.eval_loss == "Loss/val"
    assert "2 series, by 'run': a, b" in replay("events").stderr


@pytest.mark.parametrize(
    ("text", "run", "error"),
    [
        ("rank,step,loss\n" + lines("0,{step},9\n1,{step},{loss}"), "1", "2 series, by 'rank'"),
        ("Step,a - loss,b - loss\n" + lines("{step},9,{loss}"), "b", "could each be the loss"),
        ("step,loss\n" + lines("{step},9\n{step},{loss}"), None, "4 steps have several losses"),
        ("step,loss,loss\n" + lines("{step},9,{loss}"), None, "could each be the loss"),
    ],
)
def test_several_series_are_not_merged(text, run, error):
    assert error in replay(path := written(text)).stderr
    assert run is None or losses_of(path, run=run) == TRUTH


def test_a_runs_name_picks_no_column():
    path = written("Step,focal-loss - train/accuracy\n" + lines("{step},{loss}"))
    assert "no loss column" in replay(path).stderr
    header = "Step,test-run - _step,test-run - train/loss,test-run - train/loss__MIN\n"
    assert losses_of(written(header + lines("{step},0,{loss},0"))) == TRUTH


def test_restarts_are_told():
    def log(*steps):
        return "".join(f"{step},{1 + start}\n" for start, each in enumerate(steps) for step in each)

    path = written("step,loss\n" + log(range(1, 20), range(1, 30), range(15, 20)))
    assert losses_of(path) == {step: 2 + (step >= 15) for step in range(1, 20)}
    assert losses_of(path, run="1") == dict.fromkeys(range(1, 20), 1)
    beginning, resume = result(path)["notes"]
    assert "from the beginning 2 times" in beginning and "back to step 15" in resume


def test_steps_within_epochs_are_counted_through():
    path = written("epoch,step,loss\n1,50,4\n1,100,3\n2,50,2\n2,100,1\n")
    assert losses_of(path) == {50: 4, 100: 3, 150: 2, 200: 1}


@pytest.mark.parametrize(("rate", "checks"), [("0.0", ["zero_lr"]), ("0.0000", [])])
def test_a_rate_that_is_rounded_is_no_rate_of_0(rate, checks):
    text = lines(f"step {{step}} loss {{loss}} lr {rate}", range(60, 0, -1), range(1, 61))
    assert [each["check"] for each in result(written(text, "a.log"))["findings"]] == checks


def test_a_thinned_log_gets_findings_and_says_which_checks_it_allowed():
    history = [{"step": 5 * n, "loss": 1.4 if n < 3 else 8.0} for n in range(1, 31)]
    found = result(written(json.dumps({"log_history": history}), "trainer_state.json"))
    assert (found["findings"], found["health"]) == (
        [{"step": 105, "check": "blow_up"}],
        "attention",
    )
    assert found["not_checked"]["zero_lr"] == "no learning rate is known"
    assert "more than 32 values" in found["not_checked"]["divergence"]
    assert "one loss in 5 steps" in found["notes"][0]


def test_a_log_of_reinforcement_learning_is_judged_by_its_reward():
    def log(reward):
        rows = (f"{step},{step / 100},{reward(step)}\n" for step in range(1, 300))
        return written("step,loss,reward\n" + "".join(rows))

    assert result(log(math.log))["health"] == "healthy"
    assert result(log(math.log), "--objective", "supervised")["health"] == "attention"
    (alarm,) = result(log(lambda step: math.log(step) * (step < 200)))["alarms"]
    assert alarm["kind"] == "divergence" and 200 < alarm["step"] < 224


def test_a_run_gets_the_findings_and_the_verdict_that_it_had_live(run_dir):
    class Sinks(sw.Callback):
        def on_loss(self, run, loss):
            return loss * (run.step < 10)

    toy.train(run_dir, 80, callbacks=[Sinks()], sinks=[sw.CSV()])
    live = [
        {"step": e["step"], "check": e["evidence"]["check"]} for e in sw.read_incidents(run_dir)
    ]
    assert [each["check"] for each in live] == ["loss_collapse"]
    for path in (run_dir, run_dir / "metrics.csv"):
        assert (result(path)["findings"], result(path)["health"]) == (live, "attention")
