"""The callback that stands for stepwatch in a MindSpore model."""

import functools
from collections.abc import Callable
from typing import Any, Self

from mindspore.train import Callback, Model

from stepwatch.api.metrics import evaluation_key, is_number
from stepwatch.backends.mindspore.ranks import MindSporeRanks
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.adapter import ATTACHED_TWICE, Adapter, calling_method
from stepwatch.hosts.common.attachment import Session
from stepwatch.hosts.mindspore import internals, support
from stepwatch.hosts.mindspore.steps import Steps
from stepwatch.hosts.mindspore.training import Memory, Training, make_host
from stepwatch.utils.errors import ConfigError, UnsupportedError
from stepwatch.utils.patches import Patches


class MindSporeCallback(Adapter, Callback):  # type: ignore[misc, unused-ignore]
    """For the `callbacks=` of `Model.train`, `fit` and `eval`, with the arguments of `attach`."""

    @classmethod
    def _attach(cls, model: Any, session: Session) -> Callable[[], None]:
        if internals.TRAIN in vars(model):
            raise ConfigError(ATTACHED_TWICE)
        session.check(support.NAME, support.lacks(internals.training_network(model)))
        adapter, patches = cls._of(session), Patches()
        patches.wrap(model, internals.TRAIN, functools.partial(adapter._join, 2))
        patches.wrap(model, "eval", functools.partial(adapter._join, 1))
        return patches.undo

    def _bind(self, session: Session) -> None:
        super()._bind(session)
        self._memory = Memory()
        self._training: Training | None = None
        self._depth = 0

    def _join(self, place: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Last in the call's `callbacks`, which is its argument number `place`."""
        given = args[place] if len(args) > place else kwargs.get("callbacks")
        callbacks = [*(given if isinstance(given, list | tuple) else filter(None, [given])), self]
        if len(args) > place:
            return call(*args[:place], callbacks, *args[place + 1 :], **kwargs)
        return call(*args, **{**kwargs, "callbacks": callbacks})

    def __enter__(self) -> Self:
        """An evaluation within training enters again."""
        call = calling_method(Model, internals.TRAIN, *internals.EVALUATE)
        if call["dataset_sink_mode"] or (
            call.get("valid_dataset") is not None and call.get("valid_dataset_sink_mode")
        ):
            raise UnsupportedError(support.NO_SINK_MODE)
        self._check_alone(call["cb_params"].list_callback)
        if not self._depth:
            self._model = call["self"]
            if "train_dataset" in call:
                self._training = Training(self._model, self._session, self._memory)
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        training, self._training, self._model = self._training, None, None
        if training:
            training.close(error)
        elif engine := self._session.engine:
            self._session.close(engine.clock.step, error)

    def on_train_begin(self, run_context: Any) -> None:
        self._steps.start(run_context)

    def on_train_step_begin(self, run_context: Any) -> None:
        self._steps.start_step(run_context.original_args().train_dataset_element)

    def on_train_step_end(self, run_context: Any) -> None:
        self._steps.end_step(run_context.original_args().net_outputs)

    def on_train_epoch_end(self, run_context: Any) -> None:
        self._steps.end_epoch()

    def on_eval_begin(self, run_context: Any) -> None:
        arguments = run_context.original_args()
        if self._session.engine is None:
            self._session.start_evaluation(make_host(self._model, MindSporeRanks()), 0)
        self._columns = arguments.valid_dataset.get_col_names()
        self._engine.start_stage("validation")
        self._engine.expect_evaluation_batches(arguments.batch_num)

    def on_eval_step_begin(self, run_context: Any) -> None:
        batch = run_context.original_args().eval_dataset_element
        self._engine.start_batch(dict(zip(self._columns, batch, strict=True)))

    def on_eval_step_end(self, run_context: Any) -> None:
        self._engine.end_batch()

    def on_eval_end(self, run_context: Any) -> None:
        # Not `eval_results`, whose `eval_loss` is that of the last batch alone.
        metrics = run_context.original_args().metrics
        scores = {name: value for name, value in metrics.items() if is_number(value)}
        self._engine.run.log({evaluation_key(k, "validation"): v for k, v in scores.items()})
        self._engine.end_stage()

    @property
    def _engine(self) -> Engine:
        assert self._session.engine is not None
        return self._session.engine

    @property
    def _steps(self) -> Steps:
        assert self._training is not None
        return self._training.steps


attach_to = MindSporeCallback._attach
