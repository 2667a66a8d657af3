"""What differs between hosts, as small protocols. A host supplies those it can."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from stepwatch.api.clock import Phase
from stepwatch.api.metrics import Reduce

T = TypeVar("T")

Array: TypeAlias = Any
"""A tensor of the host's framework. It may live on a device, where reading it stalls the step."""

Scalar: TypeAlias = Any
"""A number, or an `Array` of one element."""

Capability: TypeAlias = Literal[
    "statistics",
    "learning_rates",
    "updates",
    "checkpoints",
    "snapshots",
    "precision",
    "flops",
    "layers",
    "activations",
    "own_time",
    "torch",
    "vitals",
]
"""What a callback may list in `needs`.

`updates` is the power to step in before an update: to replace its loss, touch its gradients or skip
it. `torch` says that torch's allocator, profiler and devices are the run's. `vitals` has the
loss and the gradient norm read on every step, and a skipped step's BatchNorm buffers restored.
"""


class Arrays(Protocol):
    """Moves values to the host without stalling the device."""

    def is_array(self, value: object) -> bool: ...

    def hold(self, value: Array) -> Array:
        """A flat copy, cut off from autograd and from later changes to `value`."""

    def fetch(self, held: Sequence[Array]) -> Callable[[], list[float]]:
        """Start copying held arrays to the host. The result waits, and gives all their elements."""

    def save(self, value: Any, path: Path) -> None:
        """Write a batch, or any nest of arrays, in the framework's own format."""


class Ranks(Protocol):
    """The processes of one run."""

    rank: int
    local_rank: int
    world_size: int
    data_parallel_size: int
    """How many ranks see different data."""

    @property
    def is_connected(self) -> bool:
        """False once the user has torn down what `sum` needs."""

    def sum(
        self, numbers: Sequence[float], held: Sequence[Array] = (), own: Sequence[Scalar] = ()
    ) -> list[float]:
        """One collective: the float64 sums over ranks of `numbers`, then of all in `held`.

        After those comes each rank's `own`, in the order of the ranks.
        """

    def collectives_begun(self) -> int:
        """By anyone on this rank. Any thread may ask."""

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
    """One quantity for each parameter that has it, and for the whole model."""

    names: tuple[str, ...]
    values: Array
    total: Scalar


class Statistics(Protocol):
    """Measures the model, each statistic once per step however many ask."""

    clip_norm: float | None
    """The norm that the trainer clips to: infinite if it does not clip, `None` if unknown."""
    edited_norm: Scalar | None
    """The total norm just before clipping, if a hook may have changed it since it was measured."""

    @property
    def pays_for_clipping(self) -> bool:
        """Whether `begin` does work that the host's clipping would otherwise do."""

    def begin(self) -> Array | None:
        """The gradients are final. If they are sharded, return what the ranks must add up."""

    def combine(self, sums: Sequence[float]) -> None:
        """Take the sum over ranks of what `begin` returned."""

    def get(self, name: str) -> Statistic | None: ...


class LearningRates(Protocol):
    def current(self) -> Sequence[Scalar | None]:
        """The rate that each group of each optimizer would use now."""

    def scale(self, factor: float) -> None:
        """From now on update with `factor` times the rate that the scheduler sets."""


class Checkpoints(Protocol):
    """Every method is called on all ranks."""

    interrupts_evaluation: bool
    """Whether a preemption should be looked for between an evaluation's batches."""
    saves_regularly: bool
    """Whether the user has asked stepwatch for checkpoints on a schedule."""

    def save(self) -> None:
        """Have the run stored, within `Engine.saving`, before it trains on."""

    def distrust(self, since_step: int, reason: str) -> list[str]:
        """Have a resume pass over the checkpoints from this step on. Returns where they are."""

    def mark_weights(self) -> None:
        """An evaluation begins, which may be interrupted."""

    def interrupt_evaluation(self) -> None:
        """The ranks have agreed on a preemption."""

    def close(self, error: BaseException | None = None) -> None:
        """Finish what is being written. After an `error`, with no collective."""


class NativeCheckpoints(Checkpoints):
    """For a host that only passes a request to save on to its trainer."""

    interrupts_evaluation = saves_regularly = False

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save

    def save(self) -> None:
        self._save()

    def distrust(self, since_step: int, reason: str) -> list[str]:
        return []

    def mark_weights(self) -> None:
        pass

    def interrupt_evaluation(self) -> None:
        pass

    def close(self, error: BaseException | None = None) -> None:
        pass


class Snapshots(Protocol):
    def take(self) -> object | None:
        """Copy this rank's weights, buffers and optimizer state to host memory, if they exist."""

    def restore(self, snapshot: Any) -> None:
        """Put a snapshot back, any number of times. Learning rates stay as they are."""

    def include(self, part: Any) -> None:
        """Later snapshots also cover `part.state_dict()`, which is loaded after the weights."""

    def size_bytes(self, count: int) -> int:
        """What `count` snapshots would take now."""

    def keep_running_statistics(self) -> None:
        """Remember what a forward pass changes in the model."""

    def put_back_running_statistics(self) -> None: ...


class Precision(Protocol):
    @property
    def scales_loss(self) -> bool: ...

    def loss_scale(self) -> float:
        """Costs a host read."""

    def held_back(self) -> Scalar:
        """How many optimizers the scaler will not step, given that a gradient has overflowed."""

    def compute_dtype(self) -> str | None:
        """What the forward pass multiplies in, such as `bfloat16`; `None` until that is known."""

    def switch_off(self) -> bool:
        """Between updates: no more autocast and no scaler. False if the weights are half too."""

    def before_forward(self, look: Callable[[], None]) -> None:
        """Call `look`, which may `switch_off`, whenever the model is about to compute."""


class Flops(Protocol):
    def record(self) -> None:
        """Start noting the model's calls."""

    def count(self) -> float:
        """Stop, and give the forward and backward FLOPs of the calls noted."""


class OwnTime(Protocol):
    """What this rank computes, apart from what it waits for."""

    def start(self) -> None: ...

    def enter(self, phase: Phase) -> None: ...

    def lap(self) -> float:
        """Seconds since the last lap."""


class Device(Protocol):
    @property
    def name(self) -> str | None:
        """The accelerator's name; `None` on a CPU."""

    @property
    def cuda_index(self) -> int | None: ...

    def memory(self) -> Mapping[str, float]:
        """The allocator's figures by metric name, read without waiting for the device."""


class Norms(NamedTuple):
    """Of the parts that this rank holds, with the reduction that makes them whole."""

    statistic: Statistic
    reduce: Reduce


class Activations(NamedTuple):
    """Of one step's forward passes on this rank."""

    rms: Statistic
    largest: Statistic
    calls: Sequence[str]
    """The modules, in the order in which they returned."""
    largest_by_call: Array


class Inspector(Protocol):
    """Names are free of wrappers. No method reads the device, unless it says so."""

    def parameter_names(self, *, trainable: bool) -> list[str]: ...

    def weight_norms(self, names: Collection[str]) -> Norms | None:
        """Of those that are trainable."""

    def moment_norms(self, names: Collection[str], moment: Literal["m", "v"]) -> Norms | None:
        """Of Adam's first or second moment."""

    def watch_local_gradients(self) -> None:
        """Before a step's first forward pass."""

    def local_gradient_norms(self) -> Statistic | None:
        """After its last backward pass: this rank's own, unscaled, before any reduction."""

    def keep_weights(self, owner: object, names: Collection[str]) -> None:
        """Before an update."""

    def update_ratios(self, owner: object) -> Statistic | None:
        """After it: the change's norm over the weight's. With shards, by a collective."""

    def stable_ranks(
        self, names: Collection[str], iterations: int | None
    ) -> tuple[Statistic, Statistic] | None:
        """The top eigenvalue of each WᵀW, and the stable rank. With shards, by collectives."""


class ActivationProbe(Protocol):
    def module_names(self) -> list[str]: ...

    def watch(self, owner: object, names: Collection[str]) -> None:
        """Before a step's first forward pass."""

    def pause(self, is_paused: bool) -> None:
        """Around an evaluation."""

    def take(self, owner: object) -> Activations | None:
        """After its last. Removes the hooks."""


class Layers(Protocol):
    """Names are free of wrappers."""

    why_not_replaceable: str | None
    """Why a weight cannot be swapped for a tensor of another kind, if it cannot."""

    def modules(self, model: Any = None) -> dict[str, Any]:
        """Those of the run's model or of another, by each of their names. The root's is empty."""

    def settle(self) -> None:
        """Drop the gathered copies of sharded weights, which a change would leave stale."""

    def state(self) -> dict[str, Any]:
        """The model's `state_dict`."""

    def is_sharded(self, tensor: Array) -> bool: ...

    def local(self, tensor: Array) -> Array:
        """This rank's part, sharing its memory."""

    def copies(self, tensor: Array) -> int:
        """How many ranks hold the same part."""

    def whole(self, tensor: Array) -> Array:
        """If it is sharded, by a collective."""

    def part_of(self, whole: Array, like: Array) -> Array:
        """What this rank would hold of `whole`, were it sharded as `like` is."""

    def note_quantization(self, configs: Mapping[str, Any]) -> None:
        """These layers now have quantized weights, which the model's own saving must know."""


@dataclass(kw_only=True)
class Host:
    """One trainer, as the engine and the callbacks see it."""

    name: str
    trainer: Any = None
    """For `stepwatch.compat` alone, whose predecessors hand it on to their users' code."""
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
    """There whenever `statistics` is."""
    activations: ActivationProbe | None = None
    precision: Precision | None = None
    flops: Flops | None = None
    layers: Layers | None = None
    lacks: Mapping[Capability, str] = field(default_factory=dict)
    """Each capability that is missing, with the reason."""
    packages: Sequence[str] = ()
    """Distributions whose versions go into run.json."""
    trains: bool = True
    evaluates_between_starts: bool = False
    """Whether scripts are apt to train in many short starts, and to evaluate between them."""
    has_weights_of_step: int | None = None
    """Set if the trainer has loaded earlier weights at the end."""
    draws_progress: bool = False
    """Whether the trainer has a progress bar of its own."""
    count_samples: Callable[[Any], Scalar] | None = None
    count_tokens: Callable[[Any], Scalar] | None = None
    """The trainer's own ways to count a micro-batch, where it has them."""
    release: Callable[[], None] = lambda: None
    """Removes what the host's parts have installed."""
