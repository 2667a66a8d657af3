"""Runs a module's scenarios on real gloo ranks, each a new process."""

import faulthandler
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import time
import traceback
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import _utils as loader_internals

from tests.support.processes import environment, free_port

# Importing takes longer than most scenarios, so the ranks are forked from a process that has
# done only that. The tests that are about a launcher use the real torchrun.
_WARM = multiprocessing.get_context("forkserver")
_WARM.set_forkserver_preload(["tests.hosts.ranks.preloaded"])
_LONGEST_SCENARIO_S = 180


def serve(scenarios):
    """In a worker: run each `scenario(run_dir)`, and store what it returns on this rank."""
    folder = Path(sys.argv[1])
    # On Python 3.11 a fork can hang if a thread of gloo's is entering Python, as one does after
    # the broadcast that Accelerate makes just before it forks the loader's workers.
    if os.environ["WORLD_SIZE"] != "1":
        os.register_at_fork(before=lambda: time.sleep(0.05))
    # A loader that an earlier scenario left to the garbage collector waits this long per worker.
    loader_internals.MP_STATUS_CHECK_INTERVAL = 0.1
    dist.init_process_group("gloo")
    for name, scenario in scenarios.items():
        faulthandler.dump_traceback_later(_LONGEST_SCENARIO_S, exit=True)
        try:
            result = scenario(folder / name)
        except Exception:
            sys.exit(f"{name} failed on rank {dist.get_rank()}:\n{traceback.format_exc()}")
        (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(result))
    (folder / f"done.{dist.get_rank()}").touch()
    dist.barrier()
    dist.destroy_process_group()


def _be_rank(variables, folder, module, arguments):
    os.environ.update(variables)
    os.chdir(folder)
    log = os.open(f"rank{variables['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = [module, str(folder), *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _be_script(folder, arguments):
    os.chdir(folder)
    os.dup2(os.open("script.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = list(map(str, arguments))
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_script(*arguments):
    """Like `processes.python`, in a process that has imported the trainers. Returns its output."""
    os.environ.update(environment())
    script = _WARM.Process(target=_be_script, args=(Path.cwd(), arguments))
    script.start()
    script.join()
    assert script.exitcode == 0
    return Path("script.out").read_text()


class Launch:
    def __init__(self, folder, module, *arguments, ranks=2):
        self.folder, self._ranks = folder, ranks
        os.environ.update(environment())  # For the process that the ranks are forked from.
        shared = {"MASTER_PORT": str(free_port()), "GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        workers = []
        try:
            for rank in range(ranks):
                variables = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                worker = _WARM.Process(target=_be_rank, args=(variables, folder, module, arguments))
                worker.start()
                workers.append(worker)
            self._wait_for(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()

    def results(self, name):
        paths = (self.folder / f"{name}.{rank}.json" for rank in range(self._ranks))
        return [json.loads(path.read_text()) for path in paths]

    def _wait_for(self, workers):
        while running := [each.sentinel for each in workers if each.exitcode is None]:
            multiprocessing.connection.wait(running, timeout=1)
            if any(each.exitcode for each in workers):
                break
        logs = [
            (self.folder / f"rank{rank}.log").read_text()[-6000:] for rank in range(self._ranks)
        ]
        assert not any(each.exitcode for each in workers), "\n".join(logs)
        # A scenario that ends its process with code 0 would otherwise lose all those after it.
        for rank in range(self._ranks):
            done = self.folder / f"done.{rank}"
            assert done.exists(), f"rank {rank} left before its last scenario:\n{logs[rank]}"
            done.unlink()
