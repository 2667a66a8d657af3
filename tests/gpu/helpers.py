from contextlib import contextmanager

import torch.distributed as dist

import stepwatch as sw


class At(sw.Callback):
    """Calls a function with the run, as a step's first batch starts."""

    critical = True

    def __init__(self, step, function):
        self._step, self._function = step, function

    def on_step_start(self, run):
        if run.step == self._step:
            self._function(run)


class Files(sw.Sink):
    def __post_init__(self):
        self.sizes = {}

    def write_file(self, name, path):
        assert name not in self.sizes
        self.sizes[name] = path.stat().st_size


def artifacts(run_dir):
    folder = run_dir / "artifacts"
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@contextmanager
def one_rank(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
