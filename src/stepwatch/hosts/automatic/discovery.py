"""Finds the training in one process under `stepwatch run`. It imports no library for that."""

import contextlib
import functools
import inspect
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepwatch.hosts.automatic.orders import VARIABLE, Orders
from stepwatch.utils.import_hooks import AfterImport, Hook
from stepwatch.utils.imports import import_object
from stepwatch.utils.messages import warn

if TYPE_CHECKING:
    from stepwatch.hosts.automatic.loops import Loops

_TRAINERS = {
    "transformers.trainer": ("Trainer", ("train",)),
    "lightning.pytorch.trainer.trainer": ("Trainer", ("fit",)),
    "pytorch_lightning.trainer.trainer": ("Trainer", ("fit",)),
    "composer.trainer.trainer": ("Trainer", ("fit",)),
    "mindspore.train.model": ("Model", ("train", "fit")),
}
_LOOP_LIBRARIES = ("deepspeed.runtime.engine", "torch.distributed.pipelining.schedules")
_ENTRY_POINTS = re.compile(r"\b(?:Watch|observe|attach)\(")


def install() -> None:
    if orders := Orders.given():
        Discovery.current = Discovery(orders)
        sys.meta_path.insert(0, AfterImport(Discovery.current.hooks()))


class Discovery:
    current: "Discovery | None" = None

    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self._loops: Loops | None = None
        self._is_starting = self._is_left_alone = False
        self._started = 0

    def hooks(self) -> dict[str, Hook]:
        return {
            "torch": self._look_for_loops,
            "stepwatch.config.planning": lambda module: module.LISTENERS.append(self._plan_is_made),
            **dict.fromkeys(_LOOP_LIBRARIES, self._library_is_imported),
            **dict.fromkeys(_TRAINERS, self._look_for_trainers),
        }

    def may_start(self) -> bool:
        """A script may make a trial pass before it starts stepwatch, so its source is read too."""
        if not (self._started or self._is_left_alone) and _script_starts_stepwatch():
            self._leave_alone()
        return not self._is_left_alone

    @contextlib.contextmanager
    def starting(self) -> Iterator[dict[str, Any]]:
        """Yield the arguments for `attach`."""
        self.orders.training_found()
        self._is_starting = True
        self._started += 1
        try:
            with _random_untouched():
                yield self.orders.arguments(self._started)
        finally:
            self._is_starting = False

    def attach(self, trainer: Any) -> None:
        if self.may_start():
            self._stop_looking_for_loops()
            with self.starting() as arguments:
                import_object("stepwatch.hosts.attach:attach")(trainer, **arguments)

    def _look_for_loops(self, torch: ModuleType) -> None:
        if not self._is_left_alone:
            with _random_untouched():
                self._loops = import_object("stepwatch.hosts.automatic.loops:Loops")(self)

    def _library_is_imported(self, module: ModuleType) -> None:
        if self._loops:
            self._loops.intercept_libraries()

    def _look_for_trainers(self, module: ModuleType) -> None:
        name, methods = _TRAINERS[module.__name__]
        cls = getattr(module, name)
        build = cls.__init__

        @functools.wraps(build)
        def build_and_wait(trainer: Any, *args: Any, **kwargs: Any) -> None:
            build(trainer, *args, **kwargs)
            for method in () if self._is_left_alone else methods:
                call = vars(trainer).get(method)
                setattr(trainer, method, _FirstCall(trainer, method, call))

        cls.__init__ = build_and_wait

    def _plan_is_made(self) -> None:
        if not (self._is_starting or self._is_left_alone):
            self._leave_alone()

    def _leave_alone(self) -> None:
        self._is_left_alone = True
        self.orders.training_found()
        self._stop_looking_for_loops()
        if os.environ.get("RANK", "0") == "0":
            has_options = bool(self.orders.config or self.orders.run_dir)
            unused = ", without --config and --run-dir" * has_options
            warn(f"this script uses stepwatch itself, so `stepwatch run` leaves it alone{unused}")

    def _stop_looking_for_loops(self) -> None:
        loops, self._loops = self._loops, None
        if loops:
            loops.close()
        # Lightning's `ddp` starts the script again. Its `ddp_spawn` sends the attached trainer.
        os.environ[f"{VARIABLE}_PARENT"] = str(os.getpid())

    @property
    def is_trainers_worker(self) -> bool:
        return os.environ.get(f"{VARIABLE}_PARENT") == str(os.getppid())


class _FirstCall:
    """Stands in for a trainer's `train` or `fit`, since the script sets it up until then."""

    def __init__(self, trainer: Any, name: str, hidden: Callable[..., Any] | None) -> None:
        self._trainer, self._name, self._hidden = trainer, name, hidden
        self.__wrapped__ = getattr(trainer, name)
        self._is_waiting = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if not (self._is_waiting and Discovery.current):
            return self.__wrapped__(*args, **kwargs)
        self._is_waiting = False
        for each in [each for each in vars(trainer).values() if isinstance(each, _FirstCall)]:
            each._is_waiting = False
            del vars(trainer)[each._name]
            if each._hidden:
                setattr(trainer, each._name, each._hidden)
        before = vars(trainer).get(self._name)
        Discovery.current.attach(trainer)
        is_wrapped = vars(trainer).get(self._name) is not before
        return (getattr(trainer, self._name) if is_wrapped else self.__wrapped__)(*args, **kwargs)


@contextlib.contextmanager
def _random_untouched() -> Iterator[None]:
    """The script may have seeded it, and some imports draw."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def _script_starts_stepwatch() -> bool:
    package = sys.modules["stepwatch"]
    entry_points = [vars(package).get(name, package) for name in ("Watch", "observe", "attach")]
    known = set(map(id, [package, *entry_points]))
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name.partition(".")[0] != "stepwatch":
            # Not `vars`, which would load a lazy module.
            values = list(object.__getattribute__(module, "__dict__").values())
            if not known.isdisjoint(map(id, values)):
                with contextlib.suppress(OSError, TypeError):
                    if _ENTRY_POINTS.search(inspect.getsource(module)):
                        return True
    return False
