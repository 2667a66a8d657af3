"""TrainingStateMonitor's statistics in float64, from copies of the run's tensors."""

import numpy as np

import stepwatch as sw
from tests.support.hosts.job import TinyLM
from tests.support.toy import norm64


def everything(where="log", **more):
    kinds = ["local_norm", "device_local_norm", "local_loss", "optimizer_state", "weight_state"]
    formats = {f"{kind}_format": where for kind in [*kinds, "update_ratio"]}
    return {**formats, "stable_rank_config": {"format": where, "step_interval": 1}, **more}


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().double().clone()


class Truth(sw.Callback):
    """Trains a float64 twin, in one process, on the very batches that this rank sees."""

    critical = True

    def __post_init__(self):
        self.local, self.shared = {}, {}

    def on_step_start(self, run):
        self._before = {name: whole(each) for name, each in run.model.named_parameters()}
        self._batches = []

    def on_batch_start(self, run, batch):
        self._batches += [batch] * (run.stage == "train")

    def on_step_end(self, run):
        twin = TinyLM().double()
        twin.load_state_dict(self._before, strict=False)
        loss = sum(twin(**batch)["loss"] for batch in self._batches) / len(self._batches)
        loss.backward()
        self.local[run.step] = {
            "local_loss": loss.item(),
            "device_local_norm": norm64(each.grad for each in twin.parameters()),
            **{f"local_norm/{name}": norm64([p.grad]) for name, p in twin.named_parameters()},
        }
        after = {name: whole(each) for name, each in run.model.named_parameters()}
        shared = self.shared[run.step] = {"weight_norm": norm64(after.values())}
        for name, parameter in run.model.named_parameters():
            state, before = run.optimizers[0].state[parameter], self._before[name]
            shared[f"adam_m_norm/{name}"] = norm64([whole(state["exp_avg"])])
            shared[f"adam_v_norm/{name}"] = norm64([whole(state["exp_avg_sq"])])
            shared[f"update_ratio/{name}"] = norm64([after[name] - before]) / norm64([before])
            if parameter.dim() == 2:
                squares = np.linalg.svd(after[name].numpy(), compute_uv=False) ** 2
                shared[f"weight_eigenvalue/{name}"] = squares[0]
                shared[f"weight_stable_rank/{name}"] = squares.sum() / squares[0]


def ours(row):
    """A row without the other callbacks' metrics."""
    starts = ("local_", "device_local", "adam_", "weight_", "update_ratio")
    return {key: value for key, value in row.items() if key.startswith(starts)}
