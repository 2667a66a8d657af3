"""Tells a forward pass from its repetition, where activations are checkpointed."""

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
