import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stepwatch as sw
from stepwatch.backends.torch.inspection import attention
from tests.support import toy

MASK = torch.rand(6, 6, generator=torch.Generator().manual_seed(0)) < 0.3
MASK |= torch.eye(6, dtype=torch.bool)
CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()


def by_hand(query, key, value):
    return (query @ key.mT / 2).masked_fill(~CAUSAL, -math.inf).softmax(-1) @ value


def fused(**options):
    return lambda *qkv: F.scaled_dot_product_attention(*qkv, **options)


class Attention(nn.Module):
    def __init__(self, attend, key_heads=2):
        super().__init__()
        self.qkv, self._attend, self._key_heads = nn.Linear(4, 24), attend, key_heads

    def forward(self, x):
        query, *others = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        key, value = (each[:, : self._key_heads] for each in others)
        self.products = (query.double() @ key.double().mT).detach()
        return self._attend(query, key, value)


def measure(run_dir, module, call=lambda model, x: model(x)):
    model = nn.Sequential(module)
    _, watch = toy.watch(run_dir, model, callbacks=[sw.ActivationMonitor(1)])
    with watch:
        for x in watch.batches([5 * torch.randn(3, 6, 4)], steps=1):
            watch.backward(0 * call(model, x).sum())
            watch.step()
    return x, sw.read_metrics(run_dir)[0]


@pytest.mark.parametrize(
    ("attend", "key_heads", "mask", "scale"),
    [
        (by_hand, 2, CAUSAL, 0.5),
        (fused(is_causal=True), 2, CAUSAL, 0.5),
        (fused(attn_mask=MASK, scale=3.0), 2, MASK, 3.0),
        (fused(attn_mask=MASK.float().log(), enable_gqa=True), 1, MASK, 0.5),
    ],
)
def test_the_largest_logit_is_scaled_and_masked(
    run_dir, monkeypatch, attend, key_heads, mask, scale
):
    monkeypatch.setattr(attention, "_MOST_LOGITS", 80)
    module = Attention(attend, key_heads)
    _, row = measure(run_dir, module)
    expected = float(module.products[..., mask].max()) * scale
    assert row["attention_logit_max/0"] == pytest.approx(expected, rel=1e-5)


def test_torchs_own_attention_module(run_dir):
    module = nn.MultiheadAttention(4, 2, batch_first=True)
    x, row = measure(run_dir, module, lambda model, x: model[0](x, x, x, attn_mask=~MASK)[0])
    query, key, _ = (x @ module.in_proj_weight.T).detach().view(3, 6, 3, 2, 2).unbind(2)
    products = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(2)
    assert row["attention_logit_max/0"] == pytest.approx(float(products[..., MASK].max()), rel=1e-5)


def test_a_softmax_over_classes_is_no_attention(run_dir):
    _, row = measure(run_dir, nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1)))
    assert "activation_max/0.1" in row
    assert not any(key.startswith("attention_logit") for key in row)


def test_compiled_blocks_are_named_and_the_others_are_measured(run_dir, said):
    compiled = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager")
    _, row = measure(run_dir, nn.Sequential(compiled, Attention(fused())))
    assert said("cannot see into these compiled blocks: 0.0")
    assert {"attention_logit_max/0.1", "activation_max/0.0"} <= row.keys()


class Broken(nn.Module):
    """A graph break makes torch compile whatever is called in between, hooks included."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def mix(self, inputs):
        hidden = F.dropout(self.first(inputs))
        torch._dynamo.graph_break()
        return self.second(hidden)

    def forward(self, inputs):
        return F.dropout(self.mix(inputs)).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("monitors", [[], [sw.ActivationMonitor]], ids=["defaults", "monitor"])
@pytest.mark.parametrize("what", ["forward", "mix"])
def test_code_that_was_compiled_before_the_run_is_not_compiled_again(run_dir, said, what, monitors):
    graphs, model, inputs = [], Broken(), torch.randn(2, 4)
    compiled = torch.compile(getattr(model, what), backend=lambda g, _: graphs.append(g) or g)
    setattr(model, what, compiled)
    model(inputs)
    before = len(graphs)
    with toy.watch(run_dir, model, callbacks=[each(2) for each in monitors])[1] as watch:
        for batch in watch.batches([inputs] * 4):
            watch.backward(model(batch))
            watch.step()
    assert len(graphs) == before > 0
    assert bool(said("leaves out attention logits")) == (what == "mix" and bool(monitors))
