"""Has a rollback cover the moving average of Composer's `EMA`."""

from typing import Any

from stepwatch.core.imports import is_instance


class _Average:
    """The algorithm's own `state_dict` fails before the average has started."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._algorithm.state_dict() if self._algorithm.ema_started else {}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._algorithm.load_state_dict(state)
        else:
            self._algorithm.ema_model, self._algorithm.ema_started = None, False


def averaged_weights(state: Any) -> dict[str, Any]:
    found = (each for each in state.algorithms if is_instance(each, "composer.algorithms", "EMA"))
    return {f"average{index}": _Average(each) for index, each in enumerate(found)}
