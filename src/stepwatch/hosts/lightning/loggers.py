"""Sends stepwatch's metrics to Lightning's loggers."""

from typing import Any

from stepwatch.hosts.common.attachment import Attachment


class Loggers:
    """Calls each logger directly, because `self.log` would repeat stale values and drop others.

    Lightning logs update n as step n - 1, and stepwatch logs it as step n. To keep steps from going
    backwards, our row is sent after all of Lightning's, when the next batch starts.
    """

    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer = trainer
        self._engine = attachment.running
        self._is_due = False
        logs = trainer.loggers and trainer.log_every_n_steps
        self.relay = attachment.feed_loggers(self._send if logs else None)

    def step_ended(self) -> None:
        every = self._trainer.log_every_n_steps
        self._is_due = bool(every) and self._engine.clock.step % every == 0
        if self._is_due:
            self._engine.catch_up()
        if self._is_due or self._trainer.should_stop:
            self.relay.catch_up()

    def batch_starts(self) -> None:
        if self._is_due:
            self._is_due = False
            self.relay.flush()

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        for logger in self._trainer.loggers:
            try:
                logger.log_metrics(dict(metrics), step=step)
            except Exception as error:
                self.relay.report(error)
