from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from stepwatch.engine.counting import count_by_shape

IDS = torch.ones(2, 5, dtype=torch.long)
MASK = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 2, 2, 0]])
IMAGES = torch.zeros(3, 1, 4, 4)


@dataclass
class Encoded:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "counts"),
    [
        (IDS, (2, 10, 10)),
        ((IDS, IDS), (2, 10, 10)),
        ({"labels": torch.ones(7), "input_ids": IDS}, (2, 10, 10)),
        ({"input_ids": IDS, "attention_mask": MASK}, (2, 7, 10)),
        (UserDict(input_ids=IDS, attention_mask=MASK.bool()), (2, 7, 10)),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 5, 5)}, (2, 10, 10)),
        ({"inputs_embeds": torch.ones(2, 5, 3), "attention_mask": MASK}, (2, 7, 10)),
        ({"x": torch.ones(2, 5, 3), "attention_mask": MASK}, (2, 7, 10)),
        (({"input_ids": IDS, "attention_mask": MASK}, torch.ones(2)), (2, 7, 10)),
        (Encoded(IDS, MASK), (2, 7, 10)),
        (namedtuple("Batch", "ids mask")(IDS, MASK), (2, 7, 10)),
        ([IMAGES, torch.ones(3, dtype=torch.long)], (3, None, None)),
        ({"image": IMAGES.byte(), "scale": torch.tensor(1.0), "id": "x"}, (3, None, None)),
        (np.zeros((6, 2)), (6, None, None)),
        (["one", "two"], (2, None, None)),
        (([torch.zeros(3, 8, 8)], [{"boxes": torch.zeros(5, 4)}]), (None, None, None)),
        ((tuple(IMAGES), (0, 1, 2)), (None, None, None)),
        ([IMAGES] * 8, (None, None, None)),
        (((IMAGES, IMAGES), torch.ones(3)), (3, None, None)),
        (object(), (None, None, None)),
    ],
)
def test_counts(batch, counts):
    assert count_by_shape(batch) == counts
