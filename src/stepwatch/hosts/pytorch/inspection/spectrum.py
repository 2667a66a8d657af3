"""The largest singular value of a weight, squared, and its stable rank."""

import torch
from torch import Tensor


def top_eigenvalue_and_stable_rank(matrices: Tensor, iterations: int | None) -> Tensor:
    """For each of a batch of matrices, the pair of them. `iterations=None` is exact."""
    matrices = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mT
    # Row by row, or a CPU would lose digits in the long sum.
    size = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=-1), dim=-1)
    # Of unit size, nothing overflows. A NaN comes back through `size`, and not as an exception.
    unit = (matrices / size[..., None, None]).nan_to_num(0.0, 0.0, 0.0)
    if iterations is None:
        top = torch.linalg.eigvalsh(unit @ unit.mH)[..., -1]
    else:
        own = torch.Generator(matrices.device).manual_seed(0)
        vector = torch.empty_like(unit[..., :1]).normal_(generator=own)
        for _ in range(iterations):
            vector = torch.nn.functional.normalize(unit @ (unit.mH @ vector), dim=-2)
        top = torch.linalg.matrix_norm(unit.mH @ vector).square()
    rank = torch.where(size == 0, 0.0, size / size / top)
    return torch.stack([top * size.square(), rank], dim=-1)
