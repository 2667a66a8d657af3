"""The checks that read every weight."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from stepwatch.api import advice
from stepwatch.api.health import Drift, Outcome
from stepwatch.api.probe import Probe
from stepwatch.api.run import Run
from stepwatch.api.update import is_nonfinite
from stepwatch.health.check import LOOK_EVERY, MAX_LISTED, PASSED, Check, fault, unchecked
from stepwatch.utils.messages import counted, some

_FIRST_COMPARISON = 8


class NonFiniteWeights(Check):
    """Reads the weights at the start, at the end, rarely, and after two bad steps in a row."""

    name = "nonfinite_weights"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._bad_steps = self._latest_bad = 0
        self._masks: set[str] | None = None
        """Parameters that were not finite in a sound first step, as one with -inf for a mask."""

    def measure(self, count: int) -> None:
        vitals = self.run.update.vitals
        is_bad = vitals is not None and is_nonfinite(vitals.loss)
        follows = self._bad_steps and count == self._latest_bad + 1
        self._bad_steps = (self._bad_steps + 1 if follows else 1) if is_bad else 0
        self._latest_bad = count
        if self._bad_steps == 2:
            self.finish(count)

    def look(self, count: int) -> None:
        if count == 1 and not self._bad_steps:
            self._masks = set(self.probe.nonfinite_weights())
            self.outcome = self._if_all_is_finite()
        elif count % (8 * LOOK_EVERY) == 0 or self.outcome.state == "open":
            self.finish(count)

    def weights_restored(self) -> None:
        if self.outcome.state == "open":
            self.finish(0)

    def finish(self, count: int) -> None:
        names = [name for name in self.probe.nonfinite_weights() if name not in (self._masks or ())]
        self.outcome = self._if_all_is_finite()
        if names:
            self.outcome = fault(
                f"The weights are not finite, in {counted(len(names), 'parameter')}: "
                f"{some(names)}. Usually an update has overflowed, or Adam's `eps` is 0 in half "
                f"precision. Resume from an earlier checkpoint with a lower {advice.LEARNING_RATE}"
                ", and add `sw.Rollback()`.",
                parameters=names[:MAX_LISTED],
            )

    def _if_all_is_finite(self) -> Outcome:
        has_any = any(each.size for each in self.probe.weights().values())
        return PASSED if has_any else unchecked("this rank does not hold the weights")


class ReplicaDrift(Check):
    """Compares every bit of the weights that several ranks should share."""

    name = "replica_drift"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._checksums: dict[str, tuple[str, str]] | None = None
        self._at_start: dict[str, tuple[str, str]] = {}
        self._is_wrapped = probe.reduces_gradients
        self._agreed_at = self._read_at = run.clock.step

    def why_impossible(self) -> str | None:
        run = self.run
        if run.world_size == 1:
            return "there is one rank"
        if not self._is_wrapped and run.ranks.data_parallel_size < run.world_size:
            return "stepwatch cannot tell which ranks hold replicas"
        return None

    def training_starts(self) -> None:
        if not self._is_wrapped:
            self._at_start = self.probe.replica_checksums()

    def look(self, count: int) -> None:
        if count == _FIRST_COMPARISON or count % LOOK_EVERY == 0:
            self.finish(count)

    def finish(self, count: int) -> None:
        self._checksums, self._read_at = self.probe.replica_checksums(), self.run.clock.step

    def weights_restored(self) -> None:
        self._checksums = None

    def share(self) -> Any:
        if self._checksums is None:
            return None
        labels = [(name, label) for name, (label, _) in self._checksums.items()]
        return [len(labels), _digest(labels), _digest(self._checksums)]

    def compare(self, by_rank: Mapping[int, Any]) -> None:
        mine, self._checksums = self._checksums, None
        if mine is None or len(by_rank) < self.run.world_size:
            return
        copies: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for rank, copy in by_rank.items():
            copies[tuple(copy)].append(rank)
        if not any(count for count, _, _ in copies):
            self.outcome = unchecked("no weight is known to have a replica")
        elif len(copies) == len({labels for _, labels, _ in copies}):
            self.outcome, self._agreed_at = PASSED, self._read_at
        else:
            # One rank speaks for all that have the same weights.
            ranks_of = {ranks[0]: ranks for ranks in copies.values()}
            detail = {
                name: [label, _digest(checksum), _digest(self._at_start.get(name))]
                for name, (label, checksum) in mine.items()
            }
            details = self.run.ranks.gather(detail if self.run.rank in ranks_of else None)
            self._judge(details, ranks_of)

    def _judge(self, details: Mapping[int, Any], ranks_of: Mapping[int, list[int]]) -> None:
        holders: dict[tuple[str, str], dict[int, list[int]]] = defaultdict(dict)
        starts: dict[str, set[int]] = defaultdict(set)
        for speaker, detail in details.items():
            for name, (label, checksum, at_start) in detail.items():
                holders[name, label].setdefault(checksum, []).extend(ranks_of[speaker])
                starts[name].add(at_start)
        differing = {key: list(each.values()) for key, each in holders.items() if len(each) > 1}
        if len(differing) < len(holders):
            # The loop keeps some weights equal, so a layer that differed at the start is an expert.
            own = {name.rpartition(".")[0] for name, each in starts.items() if len(each) > 1}
            differing = {k: v for k, v in differing.items() if k[0].rpartition(".")[0] not in own}
        if not differing:
            self.outcome = PASSED
            return
        names = list(dict.fromkeys(name for name, _ in differing))
        odd: Counter[int] = Counter()
        for groups in differing.values():
            majority, *others = sorted(groups, key=len, reverse=True)
            if len(majority) > len(others[0]):
                odd.update(rank for group in others for rank in group)
        ranks = [rank for rank, _ in odd.most_common()]
        self.run.health.drift = Drift(self._agreed_at, ranks)
        who = f" Rank{'s' * (len(ranks) > 1)} {some(ranks)} left the majority." if ranks else ""
        cause = (
            "Usually the loop calls the module inside the DDP wrapper, some ranks change weights "
            "or gradients on their own, or a device is faulty. Call the wrapper itself, as in "
            "`ddp(x)`, and change weights alike on all ranks."
            if self._is_wrapped
            else "The model has no wrapper that reduces its gradients. Wrap it in "
            "`DistributedDataParallel`, and pass the wrapper to stepwatch."
        )
        self.outcome = fault(
            f"The ranks' weights differ, in {counted(len(names), 'parameter')}: {some(names)}."
            f"{who} {cause}",
            parameters=names[:MAX_LISTED],
            ranks=ranks,
        )


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())
