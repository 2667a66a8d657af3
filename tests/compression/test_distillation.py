import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import stepwatch as sw
from tests.compression.helpers import data, network, same, train
from tests.support import toy
from tests.support.hosts.job import Job, TinyLM, dataset


def teacher_lm(cls=TinyLM):
    teacher = cls(dropout=0.5)
    for parameter in teacher.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return teacher


def logits(model, batch):
    return model.head(model.down(model.up(model.embed(batch["input_ids"])).tanh()) * model.gain)


EXPECTED = {
    "kl_divergence": lambda s, t: (
        4 * functional.kl_div((s / 2).log_softmax(1), (t / 2).softmax(1), reduction="batchmean")
    ),
    "mse": functional.mse_loss,
    "normalized_mse": lambda s, t: (s - t).norm() ** 2 / t.norm() ** 2,
    "cosine": lambda s, t: functional.cosine_embedding_loss(s, t, torch.ones(len(s))),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("comparison", "compiled"), [*((each, False) for each in EXPECTED), ("mse", True)]
)
def test_loss_and_gradient_leave_the_padding_out(host, run_dir, comparison, compiled):
    teacher, student = teacher_lm(host.Model), TinyLM()
    tasks, distances = [], []
    for start in (0, 4):
        batch = torch.utils.data.default_collate(dataset()[start : start + 4])
        own, taught = (logits(m, batch)[batch["attention_mask"] == 1] for m in (student, teacher))
        distances.append(EXPECTED[comparison](own.double(), taught.double().detach()))
        tasks.append(student(**batch)["loss"])
    total = 0.5 * sum(tasks) / 2 + 3 * sum(distances) / 2
    total.backward()

    modifier = sw.OutputDistillationModifier(
        targets="head", comparison=comparison, temperature=2, orig_scale=0.5, distill_scale=3
    )
    job = Job(steps=2, accumulate=2, compiled=compiled, evaluate_every=1)
    host.run(job, run_dir, callbacks=[sw.Compression(modifier, teacher=teacher)])
    row = next(row for row in sw.read_metrics(run_dir) if row["step"] == 1)
    assert row["train/loss"] == pytest.approx(total.item(), rel=1e-5)
    assert row["distill/loss"] == pytest.approx(sum(distances).item() / 2, rel=1e-5)
    assert row["distill/task_loss"] == pytest.approx(sum(tasks).item() / 2, rel=1e-5)
    norm = toy.norm64(each.grad for each in student.parameters())
    assert row["grad/norm"] == pytest.approx(norm, rel=1e-4)
    assert teacher.training and all(each.grad is None for each in teacher.parameters())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_logits_and_layers_of_a_transformers_model(run_dir, checkpointing):
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.support.hosts.huggingface import trainer_for

    def llama(layers):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": layers}
        config = LlamaConfig(vocab_size=16, num_attention_heads=2, initializer_range=0.5, **sizes)
        return LlamaForCausalLM(config)

    student, teacher = llama(1), llama(2)
    batch = torch.utils.data.default_collate(dataset()[:8])
    own, taught = (m(**batch).logits[batch["attention_mask"] == 1] for m in (student, teacher))
    expected = EXPECTED["kl_divergence"](own, taught).item()
    trainer = trainer_for(Job(steps=4), "out", student, gradient_checkpointing=checkpointing)
    recipe = [
        sw.OutputDistillationModifier(teacher, temperature=2, end=2),
        sw.OutputDistillationModifier(
            teacher, targets=[("model.layers.0", "model.layers.1")], start=2
        ),
    ]
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.Compression(recipe)], sinks=[])
    trainer.train()
    losses = toy.series(run_dir, "distill/loss")
    assert losses[1] == pytest.approx(expected, rel=1e-5) and list(losses) == [1, 2, 3, 4]


def test_a_student_comes_to_agree_with_its_teacher(run_dir):
    teacher = network(seed=5)
    train(run_dir, sw.OutputDistillationModifier(teacher, orig_scale=0), 100)
    losses = toy.values(run_dir, "distill/loss")
    assert 0 <= losses[-1] < losses[0] / 20


def test_outside_its_time_it_changes_nothing_and_calls_no_teacher(run_dir):
    teacher, calls = network(seed=5), []
    teacher.register_forward_hook(lambda *_: calls.append(1))
    train(run_dir, sw.OutputDistillationModifier(teacher, start=2, end=4))
    assert len(calls) == 2 and list(toy.series(run_dir, "distill/loss")) == [3, 4]
    idle = sw.OutputDistillationModifier(teacher, start=9)
    assert same(train(run_dir, idle), train(run_dir, None))


def test_a_layer_is_compared_before_an_in_place_activation(run_dir):
    student, teacher = network(), network(seed=5)
    student[1] = teacher[1] = nn.ReLU(inplace=True)
    expected = functional.mse_loss(student[0](data()[0]), teacher[0](data()[0])).item()
    train(run_dir, sw.OutputDistillationModifier(teacher, targets="0"), 1, model=student)
    assert toy.values(run_dir, "distill/loss") == [pytest.approx(expected)]


def test_padding_by_token_in_a_part_of_the_model_with_a_teacher_from_a_function(run_dir):
    def embedding(seed=5):
        torch.manual_seed(seed)
        return nn.Embedding(5, 3)

    model, tokens = nn.ModuleDict({"net": embedding(0)}), torch.tensor([[1, 2, 0], [3, 0, 0]])
    expected = functional.mse_loss(model["net"].weight[1:4], embedding().weight[1:4]).item()
    modifier = sw.OutputDistillationModifier(comparison="mse", pad_token_id=0, student="net")
    _, watch = toy.watch(run_dir, model, callbacks=[sw.Compression(modifier, teacher=embedding)])
    with watch:
        watch.backward(model["net"](tokens).sum())
        watch.step()
    assert toy.values(run_dir, "distill/loss") == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a teacher"),
        ({"teacher": nn.Linear(16, 3)}, r"shape \(4, 8\) in the student and \(4, 3\)"),
        ({"teacher": nn.Linear(16, 8), "targets": "2"}, "'2' matches no module of the teacher"),
        ({"teacher": nn.Linear(16, 8), "targets": "Linear"}, "2 modules of the student and 1"),
        ({"teacher": "os:abort"}, "A recipe cannot name a teacher"),
    ],
)
def test_what_cannot_be_compared_is_named(run_dir, options, message):
    with pytest.raises(sw.ConfigError, match=message):
        train(run_dir, sw.OutputDistillationModifier(**copy.deepcopy(options)))
