"""The loggers that a trainer already has."""

from stepwatch.api.sink import Sink


class TrainerLoggers(Sink):
    """Passes metrics to the trainer's own loggers, as often as the trainer logs.

    It does nothing in the plain loop.
    """

    # A trainer's loggers are not thread-safe, so its adapter feeds them on the training thread.
    fed_by_host = True
