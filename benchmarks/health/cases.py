"""The trainings. Each bug is the only thing that is wrong with its training."""

import math
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.health.parts import (
    Classifier,
    Experts,
    LanguageModel,
    Stream,
    changed,
    points,
    text,
    with_adapters,
)
from benchmarks.health.trainers import Case

POINTS = {"model": Classifier, "data": points}
HELD_OUT = partial(text, 256, 5000)


def detach_first_block(model):
    model.blocks[0].register_forward_hook(lambda module, inputs, output: output.detach())


def checkpointed(reentrant):
    return changed(LanguageModel(reentrant=reentrant), lambda m: m.embed.requires_grad_(False))


def replace_head(model, step, kept):
    if step == 40:
        model.head = nn.Linear(model.head.in_features, model.head.out_features)


def unfreeze(model, step, kept):
    if step == 40:
        model.requires_grad_(True)


def frozen_blocks():
    return changed(LanguageModel(), lambda model: model.blocks.requires_grad_(False))


def with_batch_norm():
    return Classifier(nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))


def leak(model, step, kept):
    kept.append(torch.ones(400_000))


def fill_cache(model, step, kept):
    if step < 60:
        leak(model, step, kept)


def keep_head(model, step, kept):
    kept += [model.head.weight.detach().clone()] * (not kept)
    model.head.weight.data.copy_(kept[0])


def flip_a_bit(model, step, kept):
    if step == 30 and dist.get_rank() == 1:
        model.embed.weight.data.view(torch.int32)[0, 0] ^= 1


def prune(model, step, kept):
    weight = model.body[0].weight.data
    kept += [weight.abs() > weight.abs().quantile(0.8)] * (not kept)
    weight *= kept[0]


def freeze_batch_norm(model, step, kept):
    if step == 40:
        model.body[1].eval()


def amplify_gradients(model, step, kept):
    """Stands for an instability that clipping and Adam hide from the loss."""
    if not kept:
        kept.append(1.0)
        model.head.weight.register_hook(lambda grad: grad * kept[0])
    kept[0] *= 1.08


def masked():
    return [{**each, "labels": torch.full_like(each["labels"], -100)} for each in text()]


def squared_error(logits, labels):
    return F.mse_loss(logits, F.one_hot(labels, logits.shape[1]).float())


def negated(logits, labels):
    return F.cross_entropy(-logits, labels).detach() * 2 - F.cross_entropy(-logits, labels)


def likelihood(logits, labels):
    return F.gaussian_nll_loss(logits[:, 0], labels.float() / 20, logits[:, 1].exp())


def cosine(period):
    return lambda step: (1 + math.cos(math.pi * (step % period) / period)) / 2


def two_groups(model):
    return [{"params": model.body.parameters(), "lr": 0.0}, {"params": model.head.parameters()}]


def with_teacher():
    return changed(LanguageModel(), lambda model: model.add_module("teacher", LanguageModel()))


def own_parameters(model):
    return [each for name, each in model.named_parameters() if not name.startswith("teacher")]


def by_name(*parts):
    return lambda model: [p for name, p in model.named_parameters() if name.startswith(parts)]


def memorizing(**options):
    return {
        "model": partial(Classifier, width=128),
        "data": partial(points, 64, wrong_share=0.4),
        "held_out": partial(points, 256, seed=1, wrong_share=0.4),
        "steps": 200,
        **options,
    }


# fmt: off
BUGS = [
    Case("a detached block", "loop", "no_gradient",
         model=lambda: changed(LanguageModel(), detach_first_block)),
    Case("a reentrant checkpoint after a frozen embedding", "huggingface", "no_gradient",
         model=partial(checkpointed, True)),
    Case("a layer that is never called", "lightning", "no_gradient",
         model=lambda: changed(LanguageModel(), lambda m: m.add_module("norm", nn.LayerNorm(8)))),
    Case("both adapter factors start at 0", "composer", "no_gradient",
         model=partial(with_adapters, down_starts_at_zero=True)),
    Case("a filter that misses the blocks", "lightning", "not_optimized",
         parameters=by_name("embed", "head")),
    Case("an optimizer of another model", "loop", "not_optimized",
         parameters=lambda model: LanguageModel().parameters()),
    Case("a head that is replaced", "loop", "not_optimized", 41, after_step=replace_head),
    Case("unfrozen, but not added", "huggingface", "not_optimized", 41,
         model=frozen_blocks, after_step=unfreeze),
    Case("bfloat16 weights at a small rate", "huggingface", "not_updating",
         model=lambda: LanguageModel().bfloat16(), lr=1e-5),
    Case("a rate of 1e-12", "composer", "not_updating", lr=1e-12),
    Case("a head that is written back", "loop", "not_updating", after_step=keep_head),
    Case("a warm-up in integers", "loop", "zero_lr", schedule=lambda step: step // 1000),
    Case("a schedule that ends early", "huggingface", "zero_lr", 51,
         schedule=lambda step: max(0, 1 - step / 50)),
    Case("manual optimization without zero_grad", "lightning", "stale_gradients",
         quirks={"manual", "no zero_grad()"}),
    Case("an override that does not clear", "lightning", "stale_gradients",
         quirks={"no zero_grad()"}, lr=1e-3),
    Case("no train() after evaluating", "loop", "eval_mode", 21,
         held_out=HELD_OUT, quirks={"no train()"}),
    Case("a callback that samples in eval mode", "lightning", "eval_mode", 21,
         after_step=lambda model, step, kept: step == 20 and model.eval()),
    Case("no eval() before evaluating", "loop", "train_mode", 20, model=with_batch_norm,
         data=points, held_out=partial(points, 256, seed=1), quirks={"no eval()"}),
    Case("an unsplit stream", "loop", "repeated_data",
         data=partial(Stream, is_split=False), workers=2),
    Case("a data set that ignores the index", "huggingface", "repeated_data",
         data=lambda: text(1) * 4096),
    Case("a tensor kept from every step", "loop", "memory_growth", after_step=leak),
    Case("the same, after the first epoch", "lightning", "memory_growth",
         data=partial(text, 256), after_step=leak),
    Case("a rate 1,000 times too high", "loop", "blow_up", lr=10.0, also=("logit_growth",)),
    Case("plain SGD without clipping", "lightning", "blow_up", lr=3.0, optimizer=torch.optim.SGD,
         model=partial(Classifier, nn.Identity(), loss=squared_error), data=points, steps=12),
    Case("a gradient with the wrong sign", "composer", "blow_up",
         model=partial(Classifier, loss=negated), data=points),
    Case("a norm that climbs", "huggingface", "norm_growth", after_step=amplify_gradients),
    Case("every label masked", "huggingface", "loss_collapse", data=masked),
    Case("labels that belong to other inputs", "loop", "not_learning", model=Classifier,
         data=partial(points, 20_000, wrong_share=1.0), steps=400, lr=1e-3),
    Case("a rate 10,000 times too low", "lightning", "not_learning", lr=1e-6, steps=200),
    Case("64 noisy samples", "huggingface", "overfitting", **memorizing()),
    Case("64 noisy samples", "lightning", "overfitting", **memorizing()),
    Case("a sampler that ignores the rank", "loop", "same_data", ranks=2, quirks={"unsplit"}),
    Case("a sampler that ignores the rank", "lightning", "same_data", ranks=2, quirks={"unsplit"}),
    Case("calling the module inside DDP", "loop", "replica_drift", ranks=2,
         quirks={"calls the inner module"}),
    Case("no DDP", "loop", "replica_drift", ranks=2, quirks={"no wrapper"}),
    Case("one bit flips on one rank", "huggingface", "replica_drift", 30, ranks=2,
         after_step=flip_a_bit),
]

HEALTHY = [
    Case("frozen blocks", "loop", model=frozen_blocks),
    Case("adapters that start at 0", "huggingface", model=with_adapters),
    Case("adapters, with a warm-up from 0", "lightning", model=with_adapters,
         schedule=lambda step: min(1, step / 60)),
    Case("rarely chosen experts", "loop", model=lambda: Classifier(Experts()), data=points),
    Case("rarely chosen experts", "huggingface", model=lambda: Classifier(Experts()), data=points,
         batch_size=64),
    Case("a warm-up over most of the run", "loop", schedule=lambda step: (step / 300) ** 2,
         steps=300),
    Case("a rate that decays to 0", "huggingface", schedule=lambda step: max(0, 1 - step / 124)),
    Case("a cosine to 0", "composer", schedule=cosine(130)),
    Case("warm restarts", "lightning", schedule=cosine(100), steps=300),
    Case("a cache that fills once", "loop", after_step=fill_cache),
    Case("a cache that fills in the first epoch", "lightning", data=partial(text, 960),
         after_step=fill_cache),
    Case("a long plateau after progress", "loop", model=Classifier,
         data=partial(points, wrong_share=0.5), steps=1200),
    Case("a hinge loss that reaches 0", "loop", model=partial(Classifier, loss=F.multi_margin_loss),
         data=partial(points, 64), steps=300, lr=3e-2),
    Case("a loss that falls below 0", "lightning", model=partial(Classifier, loss=likelihood),
         data=points, lr=1e-3, steps=200),
    Case("batches of one", "loop", **POINTS, batch_size=1, steps=400, lr=3e-3),
    Case("one full batch, again and again", "loop", model=Classifier, data=partial(points, 64),
         batch_size=64),
    Case("short epochs", "huggingface", data=partial(text, 48)),
    Case("a stream that is split", "loop", data=partial(Stream, is_split=True), workers=2),
    Case("a group with a rate of 0", "composer", **POINTS, parameters=two_groups),
    Case("bfloat16 weights at a fair rate", "huggingface",
         model=lambda: LanguageModel().bfloat16()),
    Case("plain SGD", "composer", optimizer=torch.optim.SGD, lr=0.1),
    Case("80% of a layer pruned", "loop", **POINTS, after_step=prune),
    Case("batch norm frozen on purpose", "lightning", model=with_batch_norm, data=points,
         after_step=freeze_batch_norm),
    Case("dropout off from the start", "loop", model=lambda: LanguageModel().eval()),
    Case("a teacher inside the model", "huggingface", model=with_teacher,
         parameters=own_parameters),
    Case("activation checkpoints", "composer", model=partial(checkpointed, False)),
    Case("frequent evaluations", "loop", held_out=HELD_OUT, evaluate_every=5, steps=200),
    Case("a small, noisy evaluation", "lightning", model=with_batch_norm, data=points,
         held_out=partial(points, 16, seed=1), evaluate_every=10, steps=200),
    Case("manual optimization", "lightning", quirks={"manual"}),
    Case("DDP with dropout", "loop", ranks=2),
    Case("DDP with batch norm", "lightning", ranks=2, model=with_batch_norm, data=points),
    Case("DDP with adapters", "huggingface", ranks=2, model=with_adapters),
]
# fmt: on
CASES = {f"{case.name} ({case.trainer})": case for case in (*BUGS, *HEALTHY)}
