import time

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


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def artifacts(run_dir):
    folder = run_dir / "artifacts"
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
