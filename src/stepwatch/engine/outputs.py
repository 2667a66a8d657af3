"""Where a run's records go: the run folder, then the sinks."""

import contextlib
import os
import socket
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

from stepwatch.api.artifacts import Artifacts
from stepwatch.api.clock import Clock
from stepwatch.api.host import Host
from stepwatch.api.records import Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.engine.collectives import gather_now, on_rank_zero
from stepwatch.engine.plan import Plan
from stepwatch.engine.sink_worker import SinkWorker
from stepwatch.run_folder import strict_json
from stepwatch.run_folder.manifest import Manifest
from stepwatch.run_folder.writer import FolderWriter
from stepwatch.utils.imports import versions
from stepwatch.utils.messages import warn
from stepwatch.utils.secrets import scrubbed


class Outputs:
    """Rank 0 writes the shared files and feeds the sinks. Other ranks write what only they know."""

    def __init__(self, plan: Plan, host: Host, clock: Clock, run_id: str | None) -> None:
        self._rank = host.ranks.rank
        self._manifest: Manifest | None = None
        self._secrets = [secret for sink in plan.sinks for secret in sink._secrets()]
        config = scrubbed(plan.config, self._secrets)
        devices = list(gather_now(host.ranks, host.device.name or "cpu").values())

        def take_folder() -> str:
            self._manifest = _take_folder(plan, config, host, clock, run_id, devices)
            return self._manifest.run_id

        self.run_id = on_rank_zero(host.ranks, take_folder)
        continues = self._manifest is not None and self._manifest.continues
        self._writer = FolderWriter(plan.folder, self._rank, clock.step if continues else None)
        self.artifacts = Artifacts(plan.folder, plan.name, self.offer_file)
        self.listeners: list[Callable[[Row], None]] = []
        """Get each finished row, with this rank's local values in it."""
        self.uncharted: set[str] = set()
        """Groups of metrics that TensorBoard and the trainer's loggers do not get."""
        self._info = RunInfo(
            plan.name,
            plan.folder,
            clock.step,
            clock,
            host.draws_progress,
            self._rank,
            self.run_id,
            continues,
            config,
        )
        sinks = [sink for sink in plan.sinks if not sink.fed_by_host]
        self._tensorboards = [sink for sink in sinks if sink._is_tensorboard]
        self._messengers = [sink for sink in sinks if sink._tells_of_every_rank]
        self._started: set[int] = set()
        self._workers: list[SinkWorker] = []
        self._after_sinks: contextlib.ExitStack | None = contextlib.ExitStack()
        self._start([] if self._rank else sinks)
        if self.takes_files and self._manifest and continues:
            self.artifacts.hand_over_since(self._manifest.delivered_until)

    @property
    def takes_files(self) -> bool:
        return any(worker.takes_files for worker in self._workers)

    @property
    def has_tensorboard(self) -> bool:
        return bool(self._tensorboards)

    def charted(self, row: Row) -> Row:
        if not self.uncharted:
            return row
        items = row.metrics.items()
        return row._replace(
            metrics={k: v for k, v in items if k.partition("/")[0] not in self.uncharted}
        )

    def write(self, row: Row, local_keys: Collection[str]) -> None:
        whole = row
        if self._rank:
            row = row._replace(metrics={k: v for k, v in row.metrics.items() if k in local_keys})
            if self.charted(row).metrics:
                self._start(self._tensorboards)
        if row.metrics:
            self._writer.write(row)
            for worker in self._workers:
                worker.put(self.charted(row) if worker.is_tensorboard else row)
        for listener in self.listeners:
            listener(whole)

    def write_incident(self, incident: Incident) -> None:
        incident = incident._replace(
            message=scrubbed(incident.message, self._secrets),
            evidence=scrubbed(strict_json.plain(incident.evidence), self._secrets),
        )
        self._writer.write_incident(incident)
        self.announce(incident)
        if self._rank:
            warn(f"{incident.kind} on rank {self._rank}, step {incident.step}: {incident.message}")

    def announce(self, incident: Incident) -> None:
        """Give the sinks an incident that is in the run folder already. Any thread may."""
        self._start(self._messengers)
        for worker in self._workers:
            worker.put(incident)

    def offer_file(self, name: str, path: Path) -> Future[bool] | None:
        """Whether every sink that takes files took this one; `None` if there is no such sink."""
        offers = [worker.offer_file(name, path) for worker in self._workers if worker.takes_files]
        if not offers:
            return None
        taken: Future[bool] = Future()

        def conclude(_: object) -> None:
            with contextlib.suppress(InvalidStateError):
                if all(offer.done() for offer in offers):
                    taken.set_result(all(offer.result() for offer in offers))

        for offer in offers:
            offer.add_done_callback(conclude)
        return taken

    def after_sinks(self, action: Callable[[], None]) -> None:
        """Do this once the sinks have closed or were given up, and need no file any more."""
        if self._after_sinks is None:
            action()
        else:
            self._after_sinks.callback(action)

    def flush(self) -> None:
        """Return once the run folder has every row so far."""
        self._writer.flush()

    def close(self, ending: Mapping[str, Any]) -> None:
        after_sinks, self._after_sinks = self._after_sinks, None
        with contextlib.ExitStack() as always:  # These run from the last to the first.
            always.callback(self._release_folder)
            if after_sinks:
                always.enter_context(after_sinks)
            always.callback(self._close_sinks, ending["status"])
            # Before the sinks, since a launcher may kill the job while it waits for one.
            if self._manifest:
                always.callback(self._manifest.record_end, scrubbed(ending, self._secrets))
            self._writer.close()

    def _close_sinks(self, status: str) -> None:
        if self.takes_files:
            self.artifacts.hand_over_the_rest()
        for worker in self._workers:
            worker.begin_close(status)
        for worker in self._workers:
            worker.finish_close()

    def _release_folder(self) -> None:
        if self._manifest:
            self._manifest.close(
                [
                    {"name": worker.name, "dropped": worker.dropped, "failures": worker.failures}
                    for worker in self._workers
                ]
            )

    def _start(self, sinks: Collection[Sink]) -> None:
        for sink in sinks:
            if id(sink) not in self._started:
                self._started.add(id(sink))
                self._workers.append(SinkWorker(sink, self._info))


def _take_folder(
    plan: Plan, config: Any, host: Host, clock: Clock, run_id: str | None, devices: list[str]
) -> Manifest:
    about = {
        "name": plan.name,
        "config": config,
        "versions": versions(host.packages),
        "devices": devices,
    }
    start = {
        "step": clock.step,
        "host": host.name,
        "world_size": host.ranks.world_size,
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "launch_id": plan.launch_id,
    }
    return Manifest(plan.folder, run_id, about, start, resume=plan.resume)
