"""Sends a run's rows, incidents and files to the run folder and then to the sinks."""

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

from stepwatch.api.artifacts import Artifacts
from stepwatch.api.clock import Clock
from stepwatch.api.health import Outcome
from stepwatch.api.host import Host
from stepwatch.api.records import Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.engine.plan import Plan
from stepwatch.engine.sink_worker import SinkWorker
from stepwatch.run_folder import layout, strict_json
from stepwatch.run_folder.manifest import Manifest
from stepwatch.run_folder.writer import FolderWriter
from stepwatch.utils.imports import versions
from stepwatch.utils.messages import warn
from stepwatch.utils.secrets import scrubbed

_CHECKS_EVERY_S = 10.0


class RunArtifacts(Artifacts):
    """Remembers which files have been passed to the sinks."""

    def __init__(self, plan: Plan, rank: int, offer: Callable[[str, Path], object]) -> None:
        self.folder = plan.folder / layout.ARTIFACTS
        self._rank = rank
        self._run_name = plan.name
        self._offer = offer
        self._known = self._files()

    def upload(self, source: Path, name: str) -> None:
        self._offer(f"{self._run_name}/{name}", Path(source))

    def publish_since(self, moment: float) -> None:
        """Upload the files that an earlier launch did not, such as the stacks of its hang."""
        for path, changed_ns in sorted(self._known.items()):
            if changed_ns > moment * 1e9:
                self._publish(path, changed_ns)

    def publish_remaining(self) -> None:
        for path, changed_ns in sorted(self._files().items()):
            if self._known.get(path) != changed_ns:
                self._publish(path, changed_ns)

    def _publish(self, path: Path, changed_ns: int | None = None) -> None:
        self._known[path] = path.stat().st_mtime_ns if changed_ns is None else changed_ns
        self.upload(path, path.relative_to(self.folder.parent).as_posix())

    def _files(self) -> dict[Path, int]:
        files = {}
        for path in self.folder.rglob("[!.]*"):
            with contextlib.suppress(OSError):  # Another rank may be renaming it.
                if path.is_file():
                    files[path] = path.stat().st_mtime_ns
        return files


class Outputs:
    """Rank 0 writes the shared files and feeds the sinks. Other ranks write their local records."""

    def __init__(self, plan: Plan, host: Host, clock: Clock, run_id: str | None) -> None:
        self._rank = host.ranks.rank
        self._manifest: Manifest | None = None
        self._secrets = [secret for sink in plan.sinks for secret in sink.secret_values()]
        config = scrubbed(plan.config, self._secrets)
        devices = list(host.ranks.gather(host.device.name or "cpu").values())

        def take_folder() -> str:
            self._manifest = _take_folder(plan, config, host, clock, run_id, devices)
            return self._manifest.run_id

        self.run_id = host.ranks.on_rank_zero(take_folder)
        continues = self._manifest is not None and self._manifest.continues
        self._writer = FolderWriter(plan.folder, self._rank, clock.step if continues else None)
        self.artifacts = RunArtifacts(plan, self._rank, self.offer_file)
        self._withheld: dict[int, set[str]] = {}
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
            verdict=functools.partial(plan.describe_verdict, plan.folder),
        )
        self._checks: dict[str, dict[str, str]] = {}
        self._has_new_checks, self._checks_due_at = False, 0.0
        self._sinks = [sink for sink in plan.sinks if not sink.fed_by_host]
        self._workers: list[SinkWorker] = []
        self._starting = threading.Lock()
        self._after_sinks: contextlib.ExitStack | None = contextlib.ExitStack()
        self._start([] if self._rank else self._sinks)
        if self.takes_files and self._manifest and continues:
            self.artifacts.publish_since(self._manifest.delivered_until)

    @property
    def takes_files(self) -> bool:
        return any(worker.takes_files for worker in self._workers)

    def record_launch(self, fields: Mapping[str, Any]) -> None:
        """Add fields to this launch in run.json, and bring the settings there up to date."""
        if self._manifest:
            self._manifest.record(fields)

    def record_check(self, name: str, outcome: Outcome) -> None:
        entry: dict[str, str] = {"state": outcome.state}
        if outcome.state == "unchecked":
            entry["reason"] = outcome.text
        before, self._checks[name] = self._checks.get(name, {}), entry
        self._has_new_checks |= entry != before
        if (outcome.state == "open") != (before.get("state") == "open"):
            self._checks_due_at = 0.0

    def write_checks(self) -> None:
        """A write waits for the disk, so only a fault that opens or closes is written at once."""
        if self._has_new_checks and time.monotonic() >= self._checks_due_at:
            self._has_new_checks, self._checks_due_at = False, time.monotonic() + _CHECKS_EVERY_S
            self.record_launch({"checks": self._checks})

    def recover_if_deleted(self, *, looks: bool) -> bool:
        """Return true once after the run folder has vanished, and lock and describe it again."""
        if not (self._manifest and self._writer.take_loss(looks=looks)):
            return False
        self._manifest.write_anew()
        return True

    def withdraw_launch(self) -> None:
        if self._manifest:
            self._manifest.withdraw()

    def withhold(self, groups: Collection[str], sink: Sink) -> None:
        self._withheld.setdefault(id(sink), set()).update(groups)

    def row_for(self, sink: Sink, row: Row) -> Row:
        """`row` without the metrics that are withheld from `sink`."""
        if not (groups := self._withheld.get(id(sink))):
            return row
        items = row.metrics.items()
        return row._replace(metrics={k: v for k, v in items if k.partition("/")[0] not in groups})

    def write(self, row: Row, local_keys: Collection[str]) -> None:
        if self._rank:
            row = row._replace(metrics={k: v for k, v in row.metrics.items() if k in local_keys})
            takers = (sink for sink in self._sinks if sink.takes_local_metrics)
            self._start([sink for sink in takers if self.row_for(sink, row).metrics])
        if row.metrics:
            self._writer.write(row)
            for worker in self._workers:
                if not self._rank or worker.sink.takes_local_metrics:
                    worker.put(self.row_for(worker.sink, row))

    def write_incident(self, incident: Incident) -> None:
        incident = incident._replace(
            message=scrubbed(incident.message, self._secrets),
            evidence=scrubbed(strict_json.plain(incident.evidence), self._secrets),
        )
        self._writer.write_incident(incident)
        # The user's data stays in the run folder, and does not go to a tracker.
        shared = {key: each for key, each in incident.evidence.items() if key != "sample_text"}
        self.send_incident(incident._replace(evidence=shared))
        if self._rank:
            warn(f"{incident.kind} on rank {self._rank}, step {incident.step}: {incident.message}")

    def send_incident(self, incident: Incident) -> None:
        """Send the sinks an incident that is already in the run folder. Any thread may call it."""
        self._start([sink for sink in self._sinks if sink.takes_local_incidents])
        for worker in self._workers:
            worker.put(incident)

    def offer_file(self, name: str, path: Path) -> Future[bool] | None:
        """Queue a file for the sinks that take files. Return `None` if there is no such sink.

        The future's result says whether all of them stored the file.
        """
        offers = [worker.offer_file(name, path) for worker in self._workers if worker.takes_files]
        if not offers:
            return None
        taken: Future[bool] = Future()

        def on_done(_: object) -> None:
            with contextlib.suppress(InvalidStateError):
                if all(offer.done() for offer in offers):
                    taken.set_result(all(offer.result() for offer in offers))

        for offer in offers:
            offer.add_done_callback(on_done)
        return taken

    def after_sinks(self, action: Callable[[], None]) -> None:
        """Call `action` once the sinks have closed or timed out, and so need no more files."""
        if self._after_sinks is None:
            action()
        else:
            self._after_sinks.callback(action)

    def flush(self) -> None:
        """Return once the run folder has every row so far."""
        self._writer.flush()

    def close(self, ending: Mapping[str, Any]) -> None:
        after_sinks, self._after_sinks = self._after_sinks, None
        ending = {**ending, "checks": self._checks}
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
            self.artifacts.publish_remaining()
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
        with self._starting:  # Any thread may send an incident.
            for sink in sinks:
                if all(worker.sink is not sink for worker in self._workers):
                    read_rows = functools.partial(self._rows_again, sink)
                    self._workers.append(SinkWorker(sink, self._info, read_rows))

    def _rows_again(self, sink: Sink, steps: range) -> Iterator[Row]:
        return (self.row_for(sink, row) for row in self._writer.read_again(steps))


def _take_folder(
    plan: Plan, config: Any, host: Host, clock: Clock, run_id: str | None, devices: list[str]
) -> Manifest:
    about = {
        "name": plan.name,
        "config": config,
        "versions": versions(host.packages),
        "devices": devices,
        "settings": plan.settings,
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
