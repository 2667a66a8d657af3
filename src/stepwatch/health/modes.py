"""The checks on train mode and eval mode."""

from collections.abc import Callable

from stepwatch.api.probe import Probe
from stepwatch.api.run import Run
from stepwatch.health.check import MAX_LISTED, PASSED, Check, fault, steps_until_look, unchecked
from stepwatch.utils.messages import counted, some

_CONFIRMED_AFTER = 3


class _ModeCheck(Check):
    def why_impossible(self) -> str | None:
        has_any = any(each.depends_on_mode for each in self.probe.modules().values())
        return None if has_any else "the model has no dropout or batch norm layer"


class EvalMode(_ModeCheck):
    """Finds dropout and batch norm that were training, and were then switched off with their block.

    One that is switched off alone, from the start, or with frozen weights, is taken as meant.
    """

    name = "eval_mode"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._have_trained: set[str] = set()
        self._at_start: set[str] = set()
        self._root_is_training: bool | None = None
        self._has_evaluated = False
        self._since: int | None = None

    def training_starts(self) -> None:
        self._at_start = {k for k, each in self.probe.modules().items() if each.is_training}

    def evaluation_ends(self) -> None:
        self._has_evaluated = True

    def evaluation_starts(self) -> None:
        # The script may evaluate before its first step.
        self._have_trained = self._have_trained or self._at_start

    def measure(self, count: int) -> None:
        is_training = self.run.model.training
        is_due = self._since is not None and self.outcome.state != "open"
        if is_due or self._has_evaluated or is_training != self._root_is_training:
            self._root_is_training, self._has_evaluated = is_training, False
            if steps_until_look(count):
                self.look(count)

    def look(self, count: int) -> None:
        modules, step = self.probe.modules(), self.run.step
        training = {name for name, each in modules.items() if each.is_training}
        self._have_trained |= training
        off = self._have_trained - training
        names = [k for k, each in modules.items() if each.depends_on_mode and k in off]
        if names:
            learning = {k for k, each in self.probe.weights().items() if each.has_gradient}
            blocks = {name: _outermost(name, off) for name in names}
            trained = {b for b in set(blocks.values()) if any(_is_in(k, b) for k in learning)}
            names = [name for name in names if blocks[name] != name and blocks[name] in trained]
        if not names:
            self._since, self.outcome = None, PASSED
        elif self._since is None:
            self._since = step
        elif step >= self._since + _CONFIRMED_AFTER:
            self.outcome = fault(
                f"{counted(len(names), 'dropout or batch norm layer')} went into eval mode by step "
                f"{self._since:,}, and training went on that way: {some(names)}. Usually an "
                "evaluation has called `model.eval()`. Call `model.train()` after it.",
                modules=names[:MAX_LISTED],
                since=self._since,
            )


def _outermost(name: str, among: set[str]) -> str:
    while name and (parent := name.rpartition(".")[0]) in among:
        name = parent
    return name


def _is_in(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


class TrainMode(_ModeCheck):
    """Looks at the modes in the first forward pass of an evaluation."""

    name = "train_mode"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self.outcome = unchecked("stepwatch saw no evaluation call the model")
        self._evaluations = 0
        self._called: set[str] = set()
        self._stop_watching: Callable[[], None] | None = None

    def evaluation_starts(self) -> None:
        self._evaluations += 1
        is_due = self.outcome.state == "open" or not steps_until_look(self._evaluations)
        if self.run.stage == "predict" or not is_due:  # Sampling may use dropout on purpose.
            return
        if self._training_in(""):
            self._called = set()
            self._stop_watching = self.probe.watch_calls(self._note_call)
        else:
            self.outcome = PASSED

    def evaluation_ends(self) -> None:
        stop, self._stop_watching = self._stop_watching, None
        if stop:
            stop()

    def _training_in(self, module: str) -> list[str]:
        modules = self.probe.modules().items()
        return [k for k, e in modules if e.depends_on_mode and e.is_training and _is_in(k, module)]

    def _note_call(self, module: str, has_gradients: bool) -> None:
        if module in self._called:
            return
        self._called.add(module)
        if names := self._training_in(module):
            self.outcome = fault(
                f"The evaluation at step {self.run.step:,} ran with "
                f"{counted(len(names), 'dropout or batch norm layer')} in train mode: "
                f"{some(names)}. Its scores are noisy, and batch norm learns from its data. Call "
                "`model.eval()` before it, and `model.train()` after.",
                modules=names[:MAX_LISTED],
            )
            self.evaluation_ends()
            return
        self.outcome = PASSED
        if not self._training_in(""):  # Otherwise the loop may go on to call another part.
            self.evaluation_ends()
