"""The capabilities of a trainer, as small protocols. Callbacks reach them as `run.host.*`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from stepwatch.api.clock import Phase
from stepwatch.api.health import Objective
from stepwatch.api.metrics import Reduce
from stepwatch.api.probe import Probe
from stepwatch.api.reruns import Reruns
from stepwatch.api.samples import Samples

T = TypeVar("T")

Array: TypeAlias = Any
"""A tensor of the trainer's framework. Reading one that is on a device stalls the step."""

Scalar: TypeAlias = Any
"""A number, or an `Array` with one element."""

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


class Arrays(Protocol):
    """Copies tensors to the CPU without stalling the device. This is `run.host.arrays`."""

    def is_array(self, value: object) -> bool:
        """Return whether a value is a tensor of the trainer's framework.

        Args:
            value: Any object.
        """

    def hold(self, value: Array) -> Array:
        """Return a flat copy of a tensor, detached from autograd and safe from later changes.

        Args:
            value: The tensor. A sharded one is gathered, so all ranks must then call this.
        """

    def hold_scalar(self, value: Array) -> Scalar:
        """Return the number in a tensor if reading it waits for no device, and else `hold` it.

        Args:
            value: A tensor with one element.
        """

    def fetch(self, held: Sequence[Array]) -> Callable[[], list[float]]:
        """Start copying tensors to the CPU, without waiting for the device.

        Args:
            held: Tensors that `hold` returned.

        Returns:
            A function that waits for the copy, and returns all elements as one list of floats.
        """

    def copy(self, batch: Any) -> Any:
        """Return a copy of a batch on the CPU, which later changes in place do not reach.

        Args:
            batch: Any nested containers of tensors.
        """

    def save(self, value: Any, path: Path) -> None:
        """Write tensors to a file, in the framework's own format.

        Args:
            value: A batch, or any nested containers of tensors. In MindSpore, a list of dicts of
                tensors.
            path: The file to write.
        """


class Ranks(Protocol):
    """The processes of one run, and collectives over them. This is `run.ranks`.

    Attributes:
        rank: This process's rank.
        local_rank: This process's rank on its node.
        world_size: The number of ranks.
        data_parallel_size: How many ranks see different data.
    """

    rank: int
    local_rank: int
    world_size: int
    data_parallel_size: int

    @property
    def is_connected(self) -> bool:
        """False once the process group has been destroyed, after which collectives fail."""

    def sum(
        self, numbers: Sequence[float], held: Sequence[Array] = (), own: Sequence[Scalar] = ()
    ) -> list[float]:
        """Add up values over the ranks in one collective. All must call it, with equal sizes.

        It waits for the device. The sums have float64's precision in torch, and float32's in
        MindSpore.

        Args:
            numbers: Floats to add up.
            held: Tensors from `Arrays.hold`, to add up element by element. A float may stand for
                a tensor of one element.
            own: Numbers or one-element tensors that every rank should get without adding them up.

        Returns:
            One flat list, with the sums of `numbers`, then the sums of `held`, then each rank's
            `own` in rank order.
        """

    def start_sum(
        self, numbers: Sequence[float], held: Sequence[Array] = (), own: Sequence[Scalar] = ()
    ) -> tuple[Array, Callable[[], list[float]]]:
        """Like `sum`, but without waiting for the device.

        Args:
            numbers: As in `sum`.
            held: As in `sum`.
            own: As in `sum`.

        Returns:
            The result as a tensor, and a function that waits for it and returns it as a list.
        """

    def start_max(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        """Start taking each number's maximum over the ranks. All must call it, with equal sizes.

        Args:
            numbers: Floats that are not NaN.

        Returns:
            A function that waits for the maxima. Call it before the next `start_max`.
        """

    def collectives_begun(self) -> int:
        """Return how many collectives this rank has begun. Any thread may call this.

        In torch, this counts all collectives of the default process group. In MindSpore, it counts
        only stepwatch's.
        """

    def gather(self, message: Any) -> dict[int, Any]:
        """Send a value to all ranks, and return the values of all, by rank. All ranks must call it.

        Args:
            message: A JSON value. A rank that passes `None` is missing from the result.
        """

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Call a function on rank 0, and give all ranks its result or error. All must call this.

        Args:
            action: Takes no arguments and returns a JSON value.
        """

    def barrier(self) -> None:
        """Wait until all ranks have called this."""


class Statistic(NamedTuple):
    """One measurement for each parameter or module, and for the whole model.

    Attributes:
        names: The names of the parameters or modules that were measured.
        values: A tensor with one value for each name.
        total: The value for the whole model, or `None` if the measurement has no total.
    """

    names: tuple[str, ...]
    values: Array
    total: Scalar


class Statistics(Protocol):
    """Measures the gradients, once per step however many callbacks ask.

    This is `run.host.statistics`. Callbacks read the measurements through `run.statistic()`.

    Attributes:
        clip_norm: The norm that the trainer clips to. It is infinite if the trainer does not clip,
            and `None` if it is unknown.
        edited_norm: The total norm just before clipping, if a hook may have changed the gradients
            since they were measured. Otherwise `None`.
    """

    clip_norm: float | None
    edited_norm: Scalar | None

    @property
    def pays_for_clipping(self) -> bool:
        """Whether clipping reuses the norm from `begin`, whose time then is not overhead."""

    def begin(self) -> Array | None:
        """Start measuring this step's gradients, which are now final. Only the engine calls this.

        Returns:
            For sharded gradients, the partial results that the ranks must add up. Otherwise `None`.
        """

    def combine(self, sums: Sequence[float]) -> None:
        """Finish measuring sharded gradients. Only the engine calls this.

        Args:
            sums: The sum over all ranks of what `begin` returned.
        """

    def get(self, name: str) -> Statistic | None:
        """Return a measurement of this step's gradients, or `None` if there are no gradients.

        In a callback, use `run.statistic()`, which checks that the gradients are ready.

        Args:
            name: `"grad_norm"`.
        """


class LearningRates(Protocol):
    """Reads and scales the learning rates. This is `run.host.learning_rates`."""

    def current(self) -> Sequence[Scalar | None]:
        """Return the learning rate of each parameter group of each optimizer, after `scale`.

        The entry of a group that has no learning rate is `None`.
        """

    def self_computed(self) -> Mapping[int, Scalar | None]:
        """Return the groups whose optimizer works out a rate of its own, as Prodigy does.

        Each group's number maps to the rate of its latest update, or to `None` if that is unknown.
        """

    def scale(self, factor: float) -> None:
        """Multiply the scheduler's learning rates by a factor, in all later updates.

        Call it on all ranks with the same factor. The scheduler does not see the factor.

        Args:
            factor: A finite number, 0 or more. It replaces any earlier factor.
        """


class Checkpoints(Protocol):
    """Saves checkpoints and marks suspect ones. This is `run.host.checkpoints`.

    All ranks must call each method together. To save from a callback, use `run.request_save()`.

    Attributes:
        interrupts_evaluation: Whether the engine checks for a preemption between the batches of an
            evaluation.
        saves_regularly: Whether the run has a `CheckpointSaver` whose checkpoints can be resumed
            from.
    """

    interrupts_evaluation: bool
    saves_regularly: bool

    def save(self) -> None:
        """Have a checkpoint saved before the next step. Only the engine calls this.

        The implementation must do the saving inside `Engine.saving`.
        """

    def distrust(self, since_step: int, reason: str) -> list[str]:
        """Mark this run's recent checkpoints as suspect, so that a resume skips them.

        Checkpoints that a trainer wrote without stepwatch are not marked. If no checkpoint would be
        left, the oldest one from before `run.health.doubted_since` is not marked either.

        Args:
            since_step: The first step whose checkpoint is suspect.
            reason: Why. It is written to `suspect.txt` in each marked checkpoint.

        Returns:
            The paths or URLs of the marked checkpoints.
        """

    def trust(self, locations: Collection[str]) -> None:
        """Remove the marks that `distrust` has made, because the suspicion was wrong.

        Args:
            locations: What `distrust` returned.
        """

    def restorable_steps(self) -> list[int]:
        """Return the steps of this run's full checkpoints that are not suspect, newest first."""

    def restore(self, step: int) -> bool:
        """Load a checkpoint's weights and optimizer state, as a snapshot would restore them.

        The step count, the learning rates and the position in the data stay as they are.

        Args:
            step: One of `restorable_steps()`.

        Returns:
            False if the checkpoint is damaged or no longer fits the model. Nothing is then changed.
        """

    def mark_weights(self) -> None:
        """Note which weights the model has as an evaluation begins. Only the engine calls this.

        `interrupt_evaluation` does not save if the weights have been swapped since then.
        """

    def interrupt_evaluation(self) -> None:
        """Save for a preemption in the middle of an evaluation. Only the engine calls this."""

    def close(self, error: BaseException | None = None) -> None:
        """Wait for any save in progress, at the end of the run. Only the engine calls this.

        Args:
            error: The exception that is ending the run, if any. If there is one, no collective is
                used.
        """


class NativeCheckpoints(Checkpoints):
    """Passes a request to save on to the trainer, in a run without stepwatch checkpoints.

    Args:
        save: Makes the trainer write a checkpoint of its own.
    """

    interrupts_evaluation = saves_regularly = False

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save

    def save(self) -> None:
        self._save()

    def distrust(self, since_step: int, reason: str) -> list[str]:
        return []

    def trust(self, locations: Collection[str]) -> None:
        pass

    def restorable_steps(self) -> list[int]:
        return []

    def restore(self, step: int) -> bool:
        return False

    def mark_weights(self) -> None:
        pass

    def interrupt_evaluation(self) -> None:
        pass

    def close(self, error: BaseException | None = None) -> None:
        pass


class Snapshots(Protocol):
    """Copies this rank's training state to CPU memory and back. This is `run.host.snapshots`.

    No method uses a collective. All ranks must restore the same step, or their weights differ.
    """

    def take(self) -> object | None:
        """Copy this rank's weights, buffers and optimizer state to CPU memory.

        Returns:
            An object to pass to `restore`, or `None` while the model has uninitialized lazy
            parameters.
        """

    def restore(self, snapshot: Any) -> None:
        """Load a snapshot into the model and the optimizers. Learning rates stay as they are.

        Args:
            snapshot: What `take` returned. It can be restored any number of times.
        """

    def include(self, part: Any) -> None:
        """Add an object's state to all later snapshots. It is restored after the weights.

        Args:
            part: An object with `state_dict()` and `load_state_dict()`.
        """

    def size_bytes(self, count: int) -> int:
        """Return how many bytes of CPU memory snapshots would take on this rank now.

        Args:
            count: The number of snapshots.
        """

    def keep_running_statistics(self) -> None:
        """Copy the model's buffers, such as BatchNorm statistics. Only the engine calls this."""

    def put_back_running_statistics(self, condition: Array | None = None) -> None:
        """Restore those buffers after a skipped step. Only the engine calls this.

        Args:
            condition: If given, a boolean on the device that says whether to restore them.
        """


class Precision(Protocol):
    """Reads and switches off mixed precision. This is `run.host.precision`."""

    @property
    def scales_loss(self) -> bool:
        """Whether a loss scaler is active, as in fp16 training."""

    def loss_scale(self) -> float:
        """Return the current loss scale, or 1 without a scaler. This waits for the device."""

    def held_back(self) -> Scalar:
        """Return how many optimizers the scaler will not step, if a gradient has overflowed.

        Only the engine calls this. Callbacks read `run.update.vitals.held_back`.
        """

    def compute_dtype(self) -> str | None:
        """Return the dtype that the forward pass computes in, such as `bfloat16`.

        If the trainer does not state the dtype, this returns `None` until it has seen a forward
        pass.
        """

    def switch_off(self) -> bool:
        """Turn off autocast and the loss scaler. Call it between updates, on all ranks.

        Returns:
            False if the model still computes in half precision, because its weights are half
            precision too.
        """

    def before_forward(self, look: Callable[[], None]) -> None:
        """Have a function called before each forward pass, until `switch_off` is called.

        Args:
            look: Takes no arguments, and may call `switch_off`. It can be called several times in
                one forward pass.
        """


class Flops(Protocol):
    """Counts the model's floating-point operations on this rank. This is `run.host.flops`."""

    def record(self) -> None:
        """Start recording the calls of the model. Call it before a step's first forward pass."""

    def count(self) -> float:
        """Stop recording, and return the forward and backward FLOPs of the recorded calls.

        Raises:
            `UnsupportedError` if the model is sharded, or if no call was recorded.
        """


class OwnTime(Protocol):
    """Times this rank's computation, without its waits for other ranks.

    This is `run.host.own_time`. The run has a single timer, so only one callback can use it.
    """

    def start(self) -> None:
        """Install the timing hooks on the model. Call it once, in `on_start`."""

    def enter(self, phase: Phase) -> None:
        """Tell the timer that a phase begins. Call it in `on_phase`.

        Args:
            phase: The phase that `on_phase` received.
        """

    def lap(self) -> float:
        """Return the seconds of computation since the last call. On CUDA, it waits for the GPU."""


class Device(Protocol):
    """The device that this rank trains on. This is `run.host.device`."""

    @property
    def name(self) -> str | None:
        """The accelerator's name, or `None` on a CPU."""

    @property
    def count(self) -> int:
        """The number of devices that this rank's model is spread over."""

    @property
    def cuda_index(self) -> int | None:
        """The CUDA device's index, or `None` on any other device."""

    def memory(self) -> Mapping[str, float]:
        """Return the allocator's figures by name, such as `allocated_bytes`. Empty on a CPU.

        Of several devices, each figure is the highest. This does not wait for the device.
        """

    def free_bytes(self) -> float | None:
        """Return how many more bytes could be allocated, or `None` if that is unknown."""


class Norms(NamedTuple):
    """The norms of the tensors, or the shards of them, that this rank holds.

    Attributes:
        statistic: The norms by parameter, and their total.
        reduce: The `reduce` to log them with, so that the logged norms cover all shards.
    """

    statistic: Statistic
    reduce: Reduce


class Activations(NamedTuple):
    """The size of the modules' outputs in one step's forward passes, on this rank.

    Attributes:
        rms: The root mean square of each module's outputs.
        largest: The largest absolute value in each module's outputs.
        calls: The module's name for each call, in the order in which the calls returned.
        largest_by_call: A tensor with the largest absolute value of each of those calls.
        attention: The largest attention logit of each module that computes attention, or `None`.
        head: The last linear or convolutional layer that was called, or `None`.
    """

    rms: Statistic
    largest: Statistic
    calls: Sequence[str]
    largest_by_call: Array
    attention: Statistic | None = None
    head: str | None = None


class Inspector(Protocol):
    """Measures weights, optimizer state and this rank's own gradients.

    This is `run.host.inspector`. Parameter names have no DDP, FSDP or `torch.compile` prefixes.
    Results are tensors, and no method waits for the device unless it uses a collective.
    """

    def parameter_names(self, *, trainable: bool) -> list[str]:
        """Return the names of the model's parameters. A tied parameter is listed once.

        Args:
            trainable: If true, list only parameters that require a gradient.
        """

    def weight_norms(self, names: Collection[str]) -> Norms | None:
        """Return the L2 norm of each weight.

        Args:
            names: The parameters to measure. Frozen ones are ignored.

        Returns:
            The norms as `statistic`, and the `reduce` to log them with, which combines the ranks'
            shards. `None` if no parameter was measured.
        """

    def moment_norms(self, names: Collection[str], moment: Literal["m", "v"]) -> Norms | None:
        """Return the L2 norms of one of Adam's moments, in the same form as `weight_norms`.

        Args:
            names: The parameters to measure. Those without Adam state are ignored.
            moment: `"m"` for the first moment, or `"v"` for the second.
        """

    def watch_local_gradients(self) -> None:
        """Prepare for `local_gradient_norms`. Call it before the step's first forward pass."""

    def local_gradient_norms(self) -> Statistic | None:
        """Return the norms of this rank's own gradients, unscaled and before any reduction.

        Call it after the step's last backward pass. It returns `None` if no gradient was captured.
        """

    def keep_weights(self, owner: object, names: Collection[str]) -> None:
        """Copy weights for `update_ratios`. Call it before the update.

        Args:
            owner: The calling callback. Each owner has its own copies.
            names: The parameters to copy. Frozen ones are ignored.
        """

    def update_ratios(self, owner: object) -> Statistic | None:
        """Return the norm of each weight's change, divided by the weight's norm before the update.

        Call it after the update. If the weights are sharded, it uses a collective, so all ranks
        must call it.

        Args:
            owner: The callback that called `keep_weights`. Its copies are freed. If it has none,
                the result is `None`.
        """

    def stable_ranks(
        self, names: Collection[str], iterations: int | None
    ) -> tuple[Statistic, Statistic] | None:
        """Return the top eigenvalue of WᵀW and the stable rank, for each weight matrix W.

        If the weights are sharded, it uses collectives, so all ranks must call it.

        Args:
            names: The parameters to measure. Frozen and one-dimensional ones are ignored.
            iterations: The number of power iterations, or `None` for the exact eigenvalue.

        Returns:
            The eigenvalues and the stable ranks, or `None` if no parameter was measured.
        """


class ActivationProbe(Protocol):
    """Measures the outputs of modules on this rank. This is `run.host.activations`."""

    def module_names(self) -> list[str]:
        """Return the names of the model's submodules, without the prefixes of wrappers."""

    def compiled_blocks(self) -> list[str]:
        """Return the outermost compiled modules, which hooks cannot enter. The root has no name."""

    def may_recompile(self) -> bool:
        """Return whether the model or a function is compiled, so that a hook may recompile it."""

    def watch(self, owner: object, names: Collection[str]) -> None:
        """Install forward hooks for one step. Call it before the step's first forward pass.

        Args:
            owner: The calling callback. Each owner has its own hooks.
            names: The modules to measure.
        """

    def pause(self, is_paused: bool) -> None:
        """Pause or resume the hooks of all owners, so that an evaluation is not measured.

        Args:
            is_paused: True to pause, and false to resume.
        """

    def take(self, owner: object) -> Activations | None:
        """Remove the hooks and return the measurements. Call it after the last forward pass.

        Args:
            owner: The callback that called `watch`.

        Returns:
            The measurements, or `None` if no output was measured.
        """


class Layers(Protocol):
    """Gives access to the model's modules and weights, however they are wrapped or sharded.

    This is `run.host.layers`. Names have no DDP, FSDP or `torch.compile` prefixes.

    Attributes:
        why_not_replaceable: Why weights cannot be replaced by tensors of another type, such as
            quantized ones. `None` if they can.
    """

    why_not_replaceable: str | None

    def modules(self, model: Any = None) -> dict[str, Any]:
        """Return the modules by name. The root's name is empty, and a shared module has several.

        Args:
            model: Another model to list. By default the run's model.
        """

    def settle(self) -> None:
        """Free FSDP's gathered copies of the weights. Call it before you change sharded weights.

        Otherwise the next forward pass may use the stale copies.
        """

    def state(self) -> dict[str, Any]:
        """Return the model's `state_dict`. Sharded tensors stay sharded."""

    def is_sharded(self, tensor: Array) -> bool:
        """Return whether a tensor is distributed over ranks, as a `DTensor` is.

        Args:
            tensor: A weight, a gradient or a buffer.
        """

    def local(self, tensor: Array) -> Array:
        """Return this rank's shard of a tensor. It shares the tensor's memory.

        Args:
            tensor: Any tensor. For one that is not sharded, the result is all of it.
        """

    def copies(self, tensor: Array) -> int:
        """Return how many ranks hold the same shard of a tensor.

        Args:
            tensor: Any tensor. For one that is not sharded, the result is the number of ranks.
        """

    def whole(self, tensor: Array) -> Array:
        """Return the full tensor, detached from autograd.

        Args:
            tensor: Any tensor. A sharded one is gathered, so all ranks must then call this.
        """

    def part_of(self, whole: Array, like: Array) -> Array:
        """Return this rank's shard of a full tensor. This uses no collective.

        Args:
            whole: The full tensor, which must be the same on every rank.
            like: A tensor whose sharding and device the result takes.
        """

    def note_quantization(self, configs: Mapping[str, Any]) -> None:
        """Record which layers are quantized, so that Hugging Face's `save_pretrained` works.

        Args:
            configs: The torchao configuration of each quantized layer, by the layer's name.
        """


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
