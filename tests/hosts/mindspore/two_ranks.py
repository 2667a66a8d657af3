"""One of two data-parallel ranks: only the second is signalled, and both resume."""

import json
import math
import signal
from pathlib import Path

import mindspore as ms
from mindspore.communication import get_rank, init

import stepwatch as sw
from stepwatch.backends.mindspore.ranks import MindSporeRanks
from tests.monitors.truth import everything
from tests.support.hosts.mindspore import MODES, dataset, model_for, weights


class Signal(sw.Callback):
    def on_batch_start(self, run, batch):
        if (run.step, run.rank) == (3, 1):
            signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    init()
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    rank = get_rank()
    for mode in [*MODES, *MODES]:
        ms.set_context(mode=MODES[mode])
        monitors = [sw.GradMonitor(True), sw.TrainingStateMonitor(everything())]
        callbacks = [*monitors, Signal(), sw.Preemption(exit_code=None)]
        sw.attach(model := model_for(), run_dir=mode, callbacks=callbacks)
        model.train(2, dataset(rank=rank, ranks=2))

    large, tenth, infinite, plain = MindSporeRanks().sum(
        [rank * (2.0**47 + 1), rank * 0.1, rank and math.inf, rank + 1]
    )
    result = {"weights": str(weights(model)), "sums": [large, tenth, str(infinite), plain]}
    Path(f"result{rank}.json").write_text(json.dumps(result))
