"""What every op tells the shared layer about itself. `RowOp` answers most of it for row ops."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from jaxfused._kernels.call import Arrays, Call, Declaration, Types
from jaxfused._kernels.cards import Card

# Applies an op to operands given by keyword, with the caller's choice of back end.
Apply = Callable[..., Arrays]
# The type of each operand whose gradient is needed.
Wanted = Mapping[str, Any]
# For each axis of each array, the mesh axes that split it.
Specs = Mapping[str, tuple[tuple[Any, ...], ...]]


@dataclasses.dataclass(frozen=True)
class Op:
    """A function of named arrays. Subclasses add static options as fields.

    It broadcasts over leading axes, so `vmap` only adds one.
    """

    shares_rank: ClassVar[bool] = True  # Whether its operands are given the highest of their ranks.
    # Whether XLA would split its reference badly, so that we do it under an Auto mesh.
    partitions_reference: ClassVar[bool] = False
    kernels: ClassVar[Declaration | None] = None  # Without any, XLA runs the reference.
    # Operands and results that are the same on all the devices of `shared_axes`.
    replicated: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:
        # The op in jnp. It takes the operands by keyword, and defines the results' types.
        reference: ClassVar[Callable[..., Arrays]]

        @property  # A real one would keep a subclass from having it as a field.
        def name(self) -> str:
            """What `explain` and the kernels' names call the op."""

    @property
    def shared_axes(self) -> dict[Any, int]:
        """The manual mesh axes, with their sizes, whose devices work on this call together."""
        return {}

    def evaluate(self, operands: Arrays) -> Arrays:
        return self.reference(**operands)

    def in_steps(self) -> Callable[..., Arrays] | None:
        """Where the op is made of others, a function of an `Apply` and the operands."""
        return None

    def describe(self, operands: Types, results: Types, card: Card) -> Call:
        kernels: Any = self.kernels
        return Call(self.name, kernels, vars(self), operands, results, card)

    def specs(self, arrays: Types, given: Specs, mesh: Any) -> Specs:
        """How to split all the `arrays` over `mesh`, given how the operands arrive."""
        raise NotImplementedError

    def factors(self, arrays: Types) -> Mapping[str, list[str | None]]:
        """A name for each axis of each array. XLA splits axes of the same name alike."""
        raise NotImplementedError

    def summed_over(self, name: str, specs: Specs, mesh: Any) -> tuple[Any, ...]:
        """The mesh axes along which devices add up their shares of a result."""
        return ()

    def on_device(self, apply: Apply, specs: Specs, mesh: Any, operands: Arrays) -> Arrays:
        """The results of one device, from its operands."""
        raise NotImplementedError

    def without_idle_axes(self) -> "Op":
        """The op, less any `shared_axes` of a single device."""
        return self

    def on_cpu(self) -> "Op":
        """The same function, in the way that suits a CPU."""
        return self

    def batched(self, mapped: Sequence[str], operands: Arrays) -> "tuple[Op, Arrays]":
        """The call for `vmap`, which has led the operands with an axis: 1 long unless `mapped`."""
        return self, operands


class Differentiable:
    """For an op with a backward op. Others are differentiated through their reference."""

    # Other results are constants to autodiff: indices, or statistics saved for the backward op.
    # A backward reference that reads such a statistic has to supply its derivative itself.
    differentiable: ClassVar[tuple[str, ...]] = ("y",)

    def saving(self, wanted: Wanted) -> Any:
        """The op to run forwards when `backward` will follow. It may have more results."""
        return self

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        """The operands and results that `backward` needs, where the call has them."""
        raise NotImplementedError

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        """The wanted gradients, as `dx` for `x`. `kept` also holds `dy` for each result `y`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Request:
    """The static half of a call: everything but the arrays."""

    op: Op
    operands: tuple[str, ...]  # The first is the main one.
    implementation: str | None
    partition: bool  # Whether to keep kernels under an Auto mesh.
    # What lowering hands down to the call that one device makes.
    card: Card | None = None
    collectives: tuple[str, ...] = ()
    is_later_step: bool = False
    log: Any = dataclasses.field(default=None, repr=False)

    def named(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.operands, values, strict=True))
