"""Against MLCommons' own checkers."""

import json
import sys
from pathlib import Path

import pytest
import torch
from mlperf_logging.compliance_checker import mlp_compliance
from mlperf_logging.package_checker.package_checker import (
    check_systems,
    check_training_result_files,
)
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.hosts.job import Job


def lines(index=0):
    (path,) = Path("org").glob(f"results/*/resnet/result_{index}.txt")
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines()]


def logged(key, field="value", index=0):
    return [{**e, **e["metadata"]}[field] for e in lines(index) if e["key"] == key]


def complies(index=0, ruleset="4.0.0"):
    (path,) = Path("org").glob(f"results/*/resnet/result_{index}.txt")
    checker = mlp_compliance.make_checker("training", ruleset, quiet=True, werror=True)
    return mlp_compliance.main(str(path), f"training_{ruleset}/common.yaml", checker)[0]


def train_digits(callback, seed):
    torch.manual_seed(seed)
    images, labels = load_digits(return_X_y=True)
    data = torch.tensor(images / 16).float(), torch.tensor(labels)
    train, held_out = (
        TensorDataset(*(t[part] for t in data)) for part in (slice(1500), slice(1500, None))
    )
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    _, watch = toy.watch(f"run{seed}", model, optimizer, callbacks=[callback], defaults=False)
    with watch:
        for _ in range(4):
            for x, y in watch.batches(DataLoader(train, 128, shuffle=True)):
                watch.backward(torch.nn.functional.cross_entropy(model(x), y))
                watch.step()
            with watch.evaluating():
                hits = [
                    model(x).argmax(1) == y for x, y in watch.batches(DataLoader(held_out, 100))
                ]
                watch.log({"accuracy": torch.cat(hits).float().mean()})


@pytest.mark.slow
@pytest.mark.parametrize("ruleset", ["4.0.0", "2.0.0"])
def test_five_runs_pass_the_compliance_and_package_checkers(ruleset):
    def passes():
        results = check_training_result_files(
            "org", "training", ruleset, True, True, False, False, False
        )
        return results and check_systems("org", "training", ruleset)

    clear = [sys.executable, "-S", "-c", "open('cleared', 'a').write('x')"]
    for index in range(5):
        assert index != 4 or not passes()
        options = {"submitter": "org", "cache_clear_cmd": clear, "ruleset": ruleset}
        train_digits(sw.MLPerfCallback("org", index, **options), index)
        assert complies(index, ruleset) and logged("run_stop", "status", index) == ["success"]
    assert passes() and Path("cleared").read_text() == "xxxxx"

    keys = ("train_samples", "eval_samples", "global_batch_size", "seed", "cache_clear")
    assert [logged(key, index=3) for key in keys] == [[1500], [297], [128], [3], [True]]
    scores = toy.values("run0", "eval/accuracy")
    count = 1 + next(index for index, score in enumerate(scores) if score >= 0.759)
    assert logged("eval_accuracy") == scores[:count] and 1 < count < 4
    for key in ("epoch_start", "epoch_stop", "eval_accuracy"):
        assert logged(key, "epoch_num") == list(range(1, count + 1))


class Score(sw.Callback):
    def on_stage_start(self, run):
        if run.stage == "validation":
            run.log({"eval/accuracy": 0.5})


@pytest.mark.parametrize(("target", "status"), [(0.5, "success"), (0.6, "aborted")])
def test_a_run_closes_its_log_whether_or_not_it_reaches_the_target(host, run_dir, target, status):
    callbacks = [sw.MLPerfCallback("org", 0, target=target), Score()]
    host.run(Job(steps=8, accumulate=2, evaluate_every=4), run_dir, callbacks=callbacks)
    assert complies() and logged("run_stop", "status") == [status]
    keys = ("train_samples", "eval_samples", "gradient_accumulation_steps", "cache_clear")
    assert [logged(key) for key in keys] == [[32], [32], [2], [False]]
    assert logged("eval_accuracy", "epoch_num") == ([1] if status == "success" else [1, 2])


def test_a_crash_closes_the_log_and_a_resume_leaves_it_alone(run_dir, said):
    crash = At(3, lambda _: 1 / 0)
    crash.critical = True
    with pytest.raises(ZeroDivisionError):
        toy.train(
            run_dir,
            callbacks=[sw.MLPerfCallback("org", 0), crash, sw.CheckpointSaver(save_interval=2)],
        )
    before = lines()
    toy.train(run_dir, callbacks=[sw.MLPerfCallback("org", 0), sw.CheckpointSaver()])
    assert lines() == before and logged("run_stop", "status") == ["aborted"]
    assert said("cannot be resumed") and said("has no eval_accuracy")
    with pytest.raises(FileExistsError, match="another index"):
        toy.train("other", callbacks=[sw.MLPerfCallback("org", 0)])


def test_what_was_filled_in_by_hand_stays(run_dir):
    toy.train(
        run_dir,
        1,
        callbacks=[sw.MLPerfCallback("org", 0, system_name="a", system={"cooling": "air"})],
    )
    toy.train(run_dir, 1, callbacks=[sw.MLPerfCallback("org", 1, system_name="a", status="cloud")])
    system = json.loads(Path("org/systems/a.json").read_text())
    assert (system["cooling"], system["status"]) == ("air", "Available cloud")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ruleset": "4.1.0"}, "has no resnet"),
        ({"cache_clear_cmd": "false"}, "cache_clear_cmd failed"),
        ({"metric_name": "Top1"}, "never appeared.*eval/accuracy"),
    ],
)
def test_faults_name_their_cause(options, message):
    with pytest.raises(sw.ConfigError, match=message):
        train_digits(sw.MLPerfCallback("org", 0, **options), 0)
