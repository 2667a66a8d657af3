"""The inside of a model: its layers, weights and activations."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from stepwatch.api.arrays import Array
from stepwatch.api.metrics import Reduce
from stepwatch.api.optimization import Statistic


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
