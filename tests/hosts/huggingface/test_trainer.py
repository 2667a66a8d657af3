import inspect
import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
)
from transformers.integrations import TensorBoardCallback

import stepwatch as sw
from stepwatch.hosts.huggingface import internals
from tests.support import toy
from tests.support.callbacks import Ask, Due, Trace
from tests.support.hosts.huggingface import IS_4, trainer_for
from tests.support.hosts.job import VOCABULARY, Job, dataset
from tests.support.hosts.reference import expected_rows

only_5 = pytest.mark.skipif(IS_4, reason="4.x has fewer private methods")
ROUNDING = 1e-4 if IS_4 else 1e-12  # Of the loss in the trainer's own log.


class Reporter(TensorBoardCallback):
    """An integration that, like W&B, discards what comes with a lower step than it has seen."""

    def __init__(self):
        super().__init__()
        self.logs, self.highest = [], 0

    def on_log(self, args, state, control, logs, **kwargs):
        if state.global_step >= self.highest:
            self.highest = state.global_step
            self.logs.append((state.global_step, dict(logs)))

    def series(self, key):
        return [(step, logs[key]) for step, logs in self.logs if key in logs]


class Once(sw.Callback):
    def on_step_end(self, run):
        if run.step == 2:
            run.log({"once": 7})


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": VOCABULARY}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


def own_log(trainer, key):
    return [(entry["step"], entry[key]) for entry in trainer.state.log_history if key in entry]


@only_5
def test_the_private_parts_that_we_depend_on_exist():
    def parameters(name):
        return list(inspect.signature(getattr(Trainer, name)).parameters)[1:]

    assert all(hasattr(Trainer, name) for name in internals.BEFORE_CLIPPING)
    assert parameters(internals.PREPARE_INPUTS) == ["inputs"]
    assert parameters(internals.SAVE) == ["model", "trial"]
    assert parameters(internals.IS_NEW_BEST) == ["metrics", "trial"]
    assert parameters(internals.OUTPUT_DIR) == ["trial"]
    assert parameters(internals.EVALUATE)[:2] == ["trial", "ignore_keys_for_eval"]
    assert parameters(internals.LOAD_BEST) == []
    assert parameters(internals.AFTER_STEP)[:3] == ["tr_loss", "grad_norm", "model"]
    assert internals.data_parallel_size(trainer_for(Job(accumulate=2), "out")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("lora", [False, True])
def test_a_real_model_with_unequal_token_counts(tmp_path, smoothing, lora):
    def train(accumulate):
        model = gpt2()
        if lora:
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        trainer = trainer_for(
            Job(accumulate=accumulate), "out", model, label_smoothing_factor=smoothing
        )
        for sample in trainer.train_dataset:
            sample["labels"][2:][sample["attention_mask"][:-2] == 0] = -100
        run_dir = tmp_path / str(accumulate)
        sw.attach(trainer, callbacks=[sw.GradMonitor(True)], run_dir=run_dir)
        trainer.train()
        for ours, theirs in [
            ("train/loss", "loss"),
            ("grad/norm", "grad_norm"),
            ("lr/group0", "learning_rate"),
        ]:
            assert toy.series(run_dir, ours) == pytest.approx(
                dict(own_log(trainer, theirs)), rel=1e-6, abs=ROUNDING
            )
        names = {key[10:] for key in sw.read_metrics(run_dir)[0] if key.startswith("grad_norm/")}
        assert names == {name for name, each in model.named_parameters() if each.requires_grad}
        return toy.values(run_dir, "train/loss")

    accumulated = train(4)
    if not (IS_4 and smoothing):  # There the trainer adds up the micro-batches' smoothed losses.
        assert accumulated == pytest.approx(train(1), rel=1e-4)


def test_loggers_get_our_metrics_at_the_right_step_and_the_trainers_unchanged(run_dir, capsys):
    job = Job(steps=7, accumulate=2, log_every=3, evaluate_every=4)
    bare_reporter, reporter = Reporter(), Reporter()
    bare = trainer_for(job, "out", trainer_callbacks=[bare_reporter])
    bare.train()
    printed = capsys.readouterr().out
    trainer = trainer_for(job, "out", trainer_callbacks=[reporter])
    callbacks = [sw.GradMonitor(True), Once(), sw.SpeedMonitor(flops_per_token=1, peak_flops=1e9)]
    sw.attach(trainer, callbacks=callbacks, run_dir=run_dir, sinks=[sw.TrainerLoggers()])
    trainer.train()

    for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert reporter.series(key) == bare_reporter.series(key) == own_log(trainer, key) != []
    assert capsys.readouterr().out.splitlines()[0] == printed.splitlines()[0]
    for key in ("grad/norm", "speed/mfu", "grad_norm/gain"):
        assert reporter.series(key) == [
            (step, toy.series(run_dir, key)[step]) for step in (3, 4, 6, 7)
        ]
    assert reporter.series("once") == [(2, 7)]
    assert reporter.series("eval/loss") == []

    assert len(trainer.state.log_history) == len(bare.state.log_history)
    assert own_log(trainer, "speed/mfu") == [
        (s, toy.series(run_dir, "speed/mfu")[s]) for s in (3, 6)
    ]
    assert "grad_norm/" not in json.dumps(trainer.state.log_history)


def test_report_to_tensorboard(run_dir, tmp_path):
    trainer = trainer_for(Job(), tmp_path / "out", report_to="tensorboard")
    sw.attach(trainer, run_dir=run_dir)
    trainer.train()
    (events,) = (tmp_path / "out").rglob("events.*")
    scalars = EventAccumulator(str(events)).Reload().Scalars("train/grad/norm")
    assert {each.step: each.value for each in scalars} == pytest.approx(
        toy.series(run_dir, "grad/norm")
    )


def test_a_users_on_log_gets_our_metrics_and_runs_no_more_often(run_dir):
    class Sampler(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            torch.rand(1)
            seen.append(logs.get("grad/norm"))

    seen, job = [], Job(dropout=0.2, log_every=3)
    bare = trainer_for(job, "out", trainer_callbacks=[Sampler()])
    bare.train()
    trainer = trainer_for(job, "out", trainer_callbacks=[Sampler()])
    sw.attach(trainer, callbacks=[Once()], run_dir=run_dir)
    trainer.train()
    assert toy.same_weights(trainer.model, bare.model)
    assert seen == [None] * 3 + toy.values(run_dir, "grad/norm")[2::3] + [None]


def test_an_evaluation_from_a_users_callback_is_filed_at_its_step(run_dir):
    class Evaluator(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                trainer.evaluate()

    trainer = trainer_for(Job(), "out", trainer_callbacks=[Evaluator()])
    sw.attach(trainer, run_dir=run_dir)
    trainer.train()
    assert list(toy.series(run_dir, "eval/loss")) == [4]


def test_later_evaluations_overwrite_no_score_and_displace_no_run(run_dir):
    trainer = trainer_for(Job(evaluate_every=6), "out")
    sw.attach(trainer, run_dir=run_dir)
    trainer.train()
    trained = toy.series(run_dir, "eval/loss")
    trainer.model.gain.data.zero_()
    again = trainer.evaluate()["eval_loss"]
    other = trainer_for(Job(), "out")
    sw.attach(other, run_dir=run_dir)
    untrained = other.evaluate()["eval_loss"]

    assert toy.series(run_dir, "eval/loss") == trained != {6: again}
    assert toy.series(run_dir, "eval/again/loss") == {6: again}
    assert toy.series(run_dir / "evaluations" / "001", "eval/loss") == {0: untrained}


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_requested_save_is_at_the_boundary_and_resumes_exactly(
    tmp_path, run_dir, restores_callbacks
):
    job = Job(accumulate=4, dropout=0.2)
    unbroken = trainer_for(job, tmp_path / "out")
    sw.attach(unbroken, callbacks=[Ask("save", 3, "on_batch_start"), Due("1ep")], run_dir=run_dir)
    unbroken.train()
    rows = toy.series(run_dir, "train/loss")
    (checkpoint,) = (tmp_path / "out").iterdir()
    assert checkpoint.name == "checkpoint-3"

    due = Due("1ep")
    resumed = trainer_for(job, "out", restore_callback_states_from_checkpoint=restores_callbacks)
    sw.attach(resumed, callbacks=[due], run_dir=run_dir)
    resumed.train(str(checkpoint))
    assert toy.same_weights(resumed.model, unbroken.model)
    assert (toy.series(run_dir, "train/loss"), due.steps) == (rows, [4])


def test_a_requested_save_is_not_overruled_by_saving_only_the_best(tmp_path, run_dir):
    best = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_for(Job(evaluate_every=2), tmp_path / "out", **best)
    sw.attach(trainer, callbacks=[Ask("save", 4)], run_dir=run_dir)
    trainer.train()
    assert (tmp_path / "out" / "checkpoint-4").exists()
    assert trainer.state.best_metric == toy.series(run_dir, "eval/loss")[2]


def test_evaluations_outside_training_raise_their_stages_and_join_the_run(run_dir):
    trace = Trace()
    trainer = trainer_for(Job(steps=2), "out")
    handle = sw.attach(trainer, callbacks=[trace], run_dir=run_dir)
    handle.log({"early": 1})
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate({"a": dataset(8), "b": dataset(16)})
    tested = trainer.evaluate(metric_key_prefix="test")
    trainer.predict(dataset(8), metric_key_prefix="mine")
    handle.log({"late": 2})

    started = [(stage, step) for name, stage, step in trace.events if name == "stage_start"]
    assert started == [
        ("validation", 0),
        ("train", 0),
        ("validation", 2),
        ("test", 2),
        ("predict", 2),
    ]
    assert trace.events.count(("batch_start", "predict", 2)) == 1
    first, _, last = sw.read_metrics(run_dir)
    assert (first["early"], first["eval/loss"]) == (1, before["eval_loss"])
    assert (last["eval/b_loss"], last["eval/test_loss"]) == (
        after["eval_b_loss"],
        tested["test_loss"],
    )
    assert last.keys() >= {"train/loss", "eval/mine_loss", "late"}
    assert not (run_dir / "earlier").exists()


@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_left_as_it_was_found_and_trains_again(run_dir, fails):
    class Fault(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if faults and state.global_step == 3:
                raise faults.pop()

    def appearance():
        wrapped = [
            k
            for o in (trainer, trainer.accelerator)
            for k, v in vars(o).items()
            if hasattr(v, "__wrapped__")
        ]
        return trainer.args.to_dict(), list(trainer.callback_handler.callbacks), wrapped

    faults, due = [ZeroDivisionError()] * fails, Due(2)
    trainer = trainer_for(Job(steps=4), "out", trainer_callbacks=[Fault()])
    before = appearance()
    handle = sw.attach(trainer, callbacks=[due], run_dir=run_dir)
    with pytest.raises(sw.ConfigError, match="already attached"):
        sw.attach(trainer)
    if fails:
        with pytest.raises(ZeroDivisionError):
            trainer.train()
    else:
        trainer.train()
    trainer.train()
    assert due.steps == [2, 4]
    assert toy.values(run_dir, "train/samples") == [8, 16, 24, 32]
    assert len(toy.values(run_dir / "earlier" / "001", "train/loss")) == (3 if fails else 4)

    handle.detach()
    handle.detach()
    assert appearance() == before
    trainer.train()
    assert len(toy.manifest(run_dir)["starts"]) == 1


def test_an_attached_trainer_pickles(run_dir):
    trainer = trainer_for(Job(steps=2), "out")
    sw.attach(trainer, run_dir=run_dir)
    pickle.loads(pickle.dumps(trainer)).train()
    assert list(toy.series(run_dir, "grad/norm")) == [1, 2]


@only_5
def test_a_subclass_with_its_own_loss_and_its_own_clipping(run_dir, said):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 2 * model(**inputs)["loss"]

        def _clip_grad_norm(self, model):
            clipped.append(torch.nn.utils.clip_grad_value_(model.parameters(), 0.01))

    clipped, job = [], Job(steps=1, accumulate=2)
    trainer = trainer_for(job, "out", cls=Custom)
    sw.attach(trainer, run_dir=run_dir)
    trainer.train()
    (row,), (expected,) = sw.read_metrics(run_dir), expected_rows(job)
    for key in ("train/loss", "grad/norm"):
        assert row[key] == pytest.approx(2 * expected[key])
    assert (len(clipped), "grad/clipped" in row, len(said("grad/clipped is not logged"))) == (
        1,
        False,
        1,
    )


def test_seq2seq_trainer(run_dir):
    arguments = Seq2SeqTrainingArguments(
        "out", use_cpu=True, max_steps=2, eval_strategy="steps", eval_steps=2
    )
    trainer = Seq2SeqTrainer(gpt2(), arguments, train_dataset=dataset(), eval_dataset=dataset(8))
    sw.attach(trainer, run_dir=run_dir)
    trainer.train()
    assert list(toy.series(run_dir, "eval/loss").items()) == own_log(trainer, "eval_loss")
    assert list(toy.series(run_dir, "grad/norm")) == [1, 2]


def test_an_epochs_remainder_and_a_stream_without_length(tmp_path, said):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(dataset(20))

    for name, data in {"sized": dataset(20), "stream": Stream()}.items():
        trace = Trace()
        trainer = trainer_for(Job(steps=4, accumulate=2), "out")
        trainer.train_dataset = data
        sw.attach(trainer, callbacks=[trace], run_dir=tmp_path / name)
        trainer.train()
        carries_over = bool(said("makes no update from a stream's last batches"))
        expected = [8, 16, 28, 36] if carries_over else [8, 16, 20, 28]
        assert toy.values(tmp_path / name, "train/samples") == expected
        assert trace.steps("epoch_end")[0] == 3


def test_a_set_up_that_hides_its_updates_is_reported_at_attach(run_dir, said):
    trainer = trainer_for(Job(steps=2), "out")
    trainer.args.optim = "galore_adamw_layerwise"  # The optimizer given to the trainer is used.
    with pytest.raises(sw.UnsupportedError, match=r"GradMonitor needs statistics, but the optim"):
        sw.attach(trainer, callbacks=[sw.GradMonitor()])
    sw.attach(trainer, run_dir=run_dir)
    assert len(said("work here: SpeedMonitor, MemoryMonitor")) == 1
    trainer.train()
    assert toy.series(run_dir, "train/loss") == pytest.approx(
        dict(own_log(trainer, "loss")), rel=1e-6, abs=ROUNDING
    )
    assert toy.series(run_dir, "grad/norm") == toy.series(run_dir, "lr/group0") == {}
