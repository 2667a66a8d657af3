"""The check on attention logits, which can run away while the loss shows no spike."""

from stepwatch.diagnosis.recorder import Recorder
from stepwatch.health.check import PASSED, Check, fault, unchecked

# Wortsman et al. (2023) found that runs diverge once their attention logits pass this.
_RUINOUS = 1e4


class LogitGrowth(Check):
    """Judges the closer looks that the guards take on rank 0."""

    name = "logit_growth"

    def look(self, count: int) -> None:
        signals = Recorder.of(self.run).signals
        if signals is None or not signals.has_seen_attention:
            reason = signals and signals.why_not
            self.outcome = unchecked(reason or "stepwatch has seen no attention in the model")
            return
        latest = signals.latest(self.run, "attention_logit")
        self.outcome = PASSED
        if latest and latest.value >= _RUINOUS:
            self.outcome = fault(
                f"At step {latest.step}, {latest}. The softmax then picks one key, and passes no "
                "gradient. Normalize the queries and keys (QK-norm), or lower the learning rate.",
                module=latest.where,
                logit=latest.value,
            )

    def weights_restored(self) -> None:
        self.look(0)

    def finish(self, count: int) -> None:
        self.look(count)
