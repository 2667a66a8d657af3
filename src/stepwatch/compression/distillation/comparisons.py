"""How far a student's output is from its teacher's. Each is 0 where the two agree."""

import torch
from torch import Tensor
from torch.nn import functional

from stepwatch.utils.errors import ConfigError


def distance(
    name: str, student: Tensor, teacher: Tensor, kept: Tensor | None, temperature: float, dim: int
) -> Tensor:
    """The mean over positions. `kept` marks those of a sequence that are no padding."""
    dtype = torch.promote_types(student.dtype, torch.float32)
    student, teacher = student.to(dtype), teacher.to(student.device, dtype)
    share: Tensor | float = 1.0
    if kept is not None:
        # Masked rather than indexed, which would wait for the device. Zeros add to no sum below.
        padding = ~kept.to(student.device).view(*kept.shape, *[1] * (student.dim() - kept.dim()))
        student, teacher = student.masked_fill(padding, 0), teacher.masked_fill(padding, 0)
        share = (~padding).sum().clamp(min=1) / padding.numel()
    if name == "mse":
        return (student - teacher).square().mean() / share
    if name == "normalized_mse":
        return (student - teacher).square().sum() / teacher.square().sum().clamp(min=1e-12)
    if name == "cosine":
        apart = 1 - functional.cosine_similarity(student, teacher, dim).unsqueeze(dim)
        return (apart if kept is None else apart.masked_fill(padding, 0)).mean() / share
    if student.shape[dim] == 1:
        raise ConfigError("over one class, kl_divergence is always 0. Use comparison='mse'.")
    expected = (teacher / temperature).log_softmax(dim)
    gaps = expected - (student / temperature).log_softmax(dim)
    terms = expected.exp() * gaps.masked_fill(expected.isneginf(), 0)
    # The square keeps the gradients' size from depending on the temperature.
    return terms.sum(dim).mean() / share * temperature**2
