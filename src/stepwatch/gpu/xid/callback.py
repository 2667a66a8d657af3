"""`Xid`: acts on the errors that NVIDIA's driver reports."""

import contextlib
import socket
from typing import Annotated, Any

import pydantic

from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu import driver
from stepwatch.gpu.tool import Periodic, Turns, warn_idle
from stepwatch.gpu.xid.actions import Actions, by_code
from stepwatch.gpu.xid.parsing import address
from stepwatch.gpu.xid.sources import open_sources
from stepwatch.gpu.xid.watcher import Watcher
from stepwatch.utils.configurable import UserPath
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import warn


def _validate_actions(actions: dict[Any, Any]) -> dict[Any, Any]:
    by_code(actions)
    return actions


class Xid(Periodic):
    """Watches each node for GPU errors (Xids), through NVML and the kernel log, and acts on them.

    Each error gets an `xid` incident. By default, serious errors stop training and the others only
    warn.
    """

    needs = ("torch",)

    actions: Annotated[dict[Any, Any], pydantic.AfterValidator(_validate_actions)] | None = None
    """A mapping from Xid codes, such as `13,43,63-64`, to what to do: `ignore`, `warn`, `save`,
    `stop`, a command as a list of arguments, a function or `module:function`, or a list of these.
    An entry replaces the default action for its codes."""
    schedule: When = 1
    """The steps at which `save`, `stop` and functions are carried out: a number of steps, a time
    string or a schedule. Incidents and commands happen at once."""
    kernel_log: UserPath | None = None
    """A file to follow instead of the kernel log, such as the node's log mounted in a container. By
    default the first readable one of `/dev/kmsg`, `/var/log/kern.log` and `dmesg`."""

    _watcher: Watcher | None = None

    def on_start(self, run: Run) -> None:
        self._turns, self._first_step = None, run.clock.step + 1
        no_cuda = driver.why_no_cuda()
        on_node = self._gpus_on_node(run)
        if no_cuda and self.kernel_log is None:
            warn_idle(self, run, no_cuda)
        elif run.rank == min(on_node):
            sources, faults = open_sources(self.kernel_log)
            if not sources:
                run.warn_here(
                    f"Xid is idle: it can read neither the kernel's log nor NVML's events "
                    f"({'; '.join(faults)})"
                )
                return
            if self.kernel_log and faults and faults[0].startswith(str(self.kernel_log)):
                run.warn_here(f"Xid cannot read kernel_log, so it uses only NVML ({faults[0]})")
            actions, hostname = self._actions_by_code(), socket.gethostname()
            self._watcher = Watcher(run, sources, actions, _ranks_by_gpu(on_node), hostname)
            self._turns = Turns(self.schedule)

    def on_batch_end(self, run: Run) -> None:
        # This runs before the step's collective, so that no rank saves this step.
        self._forbid_saves_if_corrupt(run)
        is_waiting = self._watcher and self._watcher.waiting and run.stage == "train"
        if is_waiting and run.due_next(self.schedule):
            self._act(run, "")
        super().on_batch_end(run)

    def on_step_end(self, run: Run) -> None:
        self._forbid_saves_if_corrupt(run)
        if run.step == self._first_step:  # DataParallel uses its GPUs only once forward has run.
            on_node = self._gpus_on_node(run)
            if self._watcher:
                self._watcher.own_gpus = _ranks_by_gpu(on_node)
        super().on_step_end(run)

    def on_close(self, run: Run) -> None:
        if self._watcher:
            self._watcher.close()
            self._act(run, "", can_request=False)
        self._watcher = self._turns = None

    def _actions_by_code(self) -> dict[int, Actions]:
        return by_code(self.actions or {})

    def _forbid_saves_if_corrupt(self, run: Run) -> None:
        if self._watcher and self._watcher.has_seen_corruption:
            run.forbid_saves("an Xid error")

    def _gpus_on_node(self, run: Run) -> dict[int, list[str]]:
        hostname = socket.gethostname()
        gpus = run.ranks.gather([hostname, _own_gpus(run)])
        return {rank: own for rank, (host, own) in gpus.items() if host == hostname}

    def _act(self, run: Run, turn: str, *, can_request: bool = True) -> None:
        while self._watcher and self._watcher.waiting:
            error, actions = self._watcher.waiting.popleft()
            reason = f"Xid {error.code} on GPU {error.gpu or 'unknown'}"
            if "forbid_saves" in actions.words:
                run.forbid_saves(reason)
            if can_request and "save" in actions.words:
                run.request_save(reason)
            if can_request and "stop" in actions.words:
                run.request_stop(reason)
            for function in actions.functions:
                try:
                    function(error)
                except Exception as failure:
                    warn(f"the function for Xid {error.code} failed ({describe(failure)})", failure)


def _own_gpus(run: Run) -> list[str]:
    """Return this rank's PCI addresses, or `[]`. It must not raise: a collective follows."""
    if driver.why_no_cuda():
        return []
    with contextlib.suppress(Exception), contextlib.closing(driver.Nvml()) as nvml:
        indices = [run.host.device.cuda_index, *driver.devices_in_use()]
        return [address(nvml.bus_id(driver.device_uuid(index))) for index in indices]
    return []


def _ranks_by_gpu(on_node: dict[int, list[str]]) -> dict[str, int] | None:
    if not all(on_node.values()):
        return None
    return {gpu: rank for rank, gpus in sorted(on_node.items(), reverse=True) for gpu in gpus}
