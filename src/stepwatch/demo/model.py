"""A byte-level transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEADS = 4
VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x))))
        return out


class ByteTransformer(nn.Module):
    """Predicts each next byte. It has 12 parameter tensors per layer, plus 3."""

    def __init__(self, *, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.position = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, text: Tensor, following: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the mean cross-entropy of `following`, which is `text` shifted by one byte."""
        x = self.blocks(self.embedding(text) + self.position[: text.shape[1]])
        logits = self.head(functional.layer_norm(x, x.shape[-1:]))
        if weights is None:
            return functional.cross_entropy(logits.flatten(0, 1), following.flatten())
        losses = functional.cross_entropy(
            logits.flatten(0, 1), following.flatten(), reduction="none"
        )
        return (losses.view_as(text).mean(1) * weights).mean()
