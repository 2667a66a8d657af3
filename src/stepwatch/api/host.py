"""A trainer as a set of capabilities. Callbacks reach them as `run.host.*`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from stepwatch.api.arrays import Arrays, Scalar
from stepwatch.api.checkpoints import Checkpoints, Snapshots
from stepwatch.api.device import Device, Flops, OwnTime
from stepwatch.api.health import Objective
from stepwatch.api.inspection import ActivationProbe, Inspector, Layers
from stepwatch.api.optimization import LearningRates, Precision, Statistics
from stepwatch.api.probe import Probe
from stepwatch.api.ranks import Ranks
from stepwatch.api.reruns import Reruns
from stepwatch.api.samples import Samples

Capability: TypeAlias = Literal[
    "statistics",
    "inspector",
    "learning_rates",
    "updates",
    "checkpoints",
    "snapshots",
    "precision",
    "flops",
    "layers",
    "activations",
    "own_time",
    "reruns",
    "torch",
    "vitals",
]
"""The names that a callback may list in `needs`. The docstring of `Host` describes each."""


def _release() -> None:
    """Remove the hooks that the capabilities have installed. Only the engine calls this."""


@dataclass(kw_only=True)
class Host:
    """A trainer, as the engine and the callbacks see it. This is `run.host`.

    Not every trainer has every capability. List those that your callback uses in its `needs`, and
    stepwatch refuses a trainer that lacks one before training starts. `needs` accepts these names:

    - `"statistics"`: gradient norms through `run.statistic()`, `run.grad_norm` and
      `run.host.statistics`.
    - `"inspector"`: the norms of weights and optimizer state, through `run.host.inspector`.
    - `"learning_rates"`: reading and scaling the learning rates through `run.host.learning_rates`.
    - `"updates"`: changing an update before it is applied, by replacing its loss, editing its
      gradients or skipping it. Overriding `on_loss`, `on_gradients` or `on_after_update` implies
      this need.
    - `"checkpoints"`: stepwatch can save and resume the run, through `run.host.checkpoints`.
    - `"snapshots"`: copies of the training state in CPU memory, through `run.host.snapshots`.
    - `"precision"`: the loss scale and autocast, through `run.host.precision`.
    - `"flops"`: counting FLOPs through `run.host.flops`.
    - `"layers"`: the model's modules and weights, through `run.host.layers`.
    - `"activations"`: the outputs of modules, through `run.host.activations`.
    - `"own_time"`: this rank's time without its waits for others, through `run.host.own_time`.
    - `"reruns"`: running a step again before its update, through `run.host.reruns`.
    - `"torch"`: the run trains with torch, so torch's allocator, profiler and devices apply.
    - `"vitals"`: stepwatch reads the loss and the gradient norm on every step, into
      `run.update.vitals`, and restores BatchNorm buffers after a skipped step. It costs one wait
      for the device in each step, unless `results_needed` allows them to come later.

    An attribute for a capability that the trainer lacks is `None`.

    Attributes:
        name: The trainer's name, such as `Lightning` or `the plain loop`.
        trainer: The trainer object, or `None`. It exists only for `stepwatch.compat`, whose
            callbacks pass it to user code.
        model: The model, without DDP or `torch.compile` wrappers.
        optimizers: The optimizers.
        arrays: Copies tensors to the CPU. Every trainer has it.
        ranks: The processes of the run, and collectives over them. Every trainer has it.
        device: The device that this rank trains on. Every trainer has it.
        own_time: Times this rank's computation.
        statistics: Measures the gradients.
        learning_rates: Reads and scales the learning rates.
        checkpoints: Saves checkpoints and marks suspect ones.
        snapshots: Copies the training state to CPU memory and back.
        inspector: Measures weights, optimizer state and local gradients. It is available whenever
            `statistics` is, except under DeepSpeed and in a pipeline.
        activations: Measures the outputs of modules.
        precision: Reads and switches off mixed precision.
        flops: Counts FLOPs.
        layers: Gives access to the model's modules and weights.
        probe: Samples weights, modes and batches. Every built-in trainer has it.
        samples: Tells which samples are in the step. Every torch trainer has it.
        reruns: Runs a step again.
        objective: The objective that the trainer's class implies, if any.
        lacks: The reason why each missing capability is missing, by its name in `needs`.
        packages: The Python distributions whose versions are recorded in `run.json`.
        trains: False if the trainer was started only to evaluate or predict.
        evaluates_between_starts: Whether scripts for this trainer often call `fit()` or `train()`
            many times, and evaluate between the calls.
        has_weights_of_step: If the trainer loaded earlier weights at the end of training, such as
            the best ones, their step. Otherwise `None`.
        draws_progress: Whether the trainer shows a progress bar of its own.
        count_samples: The trainer's own function that counts a micro-batch's samples, if it has
            one.
        count_tokens: The same for tokens.
        count_batch: The trainer's way to count a micro-batch whose shapes would mislead. It takes
            the batch and the counts by shape, and returns better ones.
        count_weight: How many ranks this one counts for. In a pipeline, only the first stage does.
        advice: This trainer's words for the phrases in `stepwatch.api.advice`, which messages use.
    """

    name: str
    trainer: Any = None
    model: Any
    optimizers: Sequence[Any]
    arrays: Arrays
    ranks: Ranks
    device: Device
    own_time: OwnTime | None = None
    statistics: Statistics | None = None
    learning_rates: LearningRates | None = None
    checkpoints: Checkpoints | None = None
    snapshots: Snapshots | None = None
    inspector: Inspector | None = None
    activations: ActivationProbe | None = None
    precision: Precision | None = None
    flops: Flops | None = None
    layers: Layers | None = None
    probe: Probe | None = None
    samples: Samples | None = None
    reruns: Reruns | None = None
    objective: Objective | None = None
    lacks: Mapping[Capability, str] = field(default_factory=dict)
    packages: Sequence[str] = ()
    trains: bool = True
    evaluates_between_starts: bool = False
    has_weights_of_step: int | None = None
    draws_progress: bool = False
    count_samples: Callable[[Any], Scalar] | None = None
    count_tokens: Callable[[Any], Scalar] | None = None
    count_batch: Callable[[Any, Any], Any] | None = None
    count_weight: int = 1
    advice: Mapping[str, str] = field(default_factory=dict)
    release: Callable[[], None] = _release
