"""Starts and ends a run around MindSpore's `train`, `fit` and `eval`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from mindspore.train import Callback, Model

from stepwatch.api.metrics import evaluation_key, is_number
from stepwatch.backends.mindspore.ranks import MindSporeRanks
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.adapter import (
    ATTACHED_TWICE,
    Adapter,
    adapter_for,
    calling_trainer,
    check_once,
)
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.mindspore import internals, support
from stepwatch.hosts.mindspore.steps import Steps
from stepwatch.hosts.mindspore.training import Progress, Training, make_host
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.patches import Patches


class MindSporeCallback(Adapter, Callback):  # type: ignore[misc, unused-ignore]
    """Adds stepwatch to a MindSpore `Model` through the `callbacks=` of `train`, `fit` or `eval`.

    It is an alternative to `attach`. List it last, so that the other callbacks have seen a step
    before stepwatch saves it.

    Args:
        callbacks: Callbacks to run in addition to `defaults()`. A callback of the same class as a
            default one replaces it.
        config: More callbacks and sinks, as the path of a YAML file or a mapping with the same
            content.
        defaults: If false, the default callbacks are not added. The two default guards stay if you
            pass a `Rollback`, which depends on them.
        sinks: Where to send metrics, incidents and files, instead of the console and the trainer's
            own loggers. The run folder is always written.
        run_dir: The run folder. By default `runs/<run_name>`.
        run_name: The run's name. By default the name of the script.
        resume: Whether to continue from the newest valid stepwatch checkpoint. If false, an earlier
            run in the folder is moved aside.
        objective: `supervised`, `reinforcement` or `adversarial`. Only under `supervised` does a
            rising loss mean a worse model. With `auto`, stepwatch recognizes it from the run.
    """

    def _bind(self, attachment: Attachment) -> None:
        super()._bind(attachment)
        self._progress = Progress()
        self._training: Training | None = None
        self._model: Any = None
        self._depth = 0

    def _add_self(self, model: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Add this adapter to the end of the call's `callbacks`."""
        bound = inspect.signature(call).bind(*args, **kwargs)
        if bound.arguments.get("dataset_sink_mode"):
            support.refuse_sink_mode()
        given = bound.arguments.get("callbacks")
        others = given if isinstance(given, list | tuple) else filter(None, [given])
        bound.arguments["callbacks"], self._model = [*others, self], model
        return call(*bound.args, **bound.kwargs)

    def __enter__(self) -> Self:
        """Begin a call. MindSpore enters again for an evaluation within training."""
        if not self._depth:
            self._model = self._model or calling_trainer(Model)
            self._training = Training(self._model, self._attachment, self._progress)
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if self._training and not self._depth:
            training, self._training, self._model = self._training, None, None
            training.close(error)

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
        if arguments.dataset_sink_mode:
            support.refuse_sink_mode()
        check_once(arguments.list_callback)
        if self._attachment.engine is None:
            self._attachment.start_evaluation(make_host(self._model, MindSporeRanks()), 0)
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
        return self._attachment.running

    @property
    def _steps(self) -> Steps:
        assert self._training is not None
        return self._training.steps


def attach_to(model: Any, attachment: Attachment) -> Callable[[], None]:
    if internals.TRAIN in vars(model):
        raise ConfigError(ATTACHED_TWICE)
    attachment.check(support.NAME, support.lacks(internals.training_network(model)))
    adapter, patches = adapter_for(attachment, MindSporeCallback), Patches()
    for name in (internals.TRAIN, "eval"):
        patches.wrap(model, name, functools.partial(adapter._add_self, model))
    return patches.undo
