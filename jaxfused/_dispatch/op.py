"""What every op tells the shared layer about itself.

`RowOp` answers most of it for ops on rows, and `MatrixOp` for ops on matrices.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias, TypeVar

from jax.core import ShapedArray

from jaxfused._kernels.call import Arrays, Call, Declaration, Types
from jaxfused._kernels.cards import Card
from jaxfused._kernels.types import DType, Mesh, MeshAxis

# Applies an op to operands that are given by keyword, with the caller's choice of back end.
Apply: TypeAlias = Callable[..., Arrays]
# The type of each operand whose gradient is needed.
Wanted: TypeAlias = Mapping[str, ShapedArray]
MeshAxes: TypeAlias = tuple[MeshAxis, ...]
# For each axis of each array, the mesh axes that split it.
Specs: TypeAlias = Mapping[str, tuple[MeshAxes, ...]]

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Op:
    """A function of named arrays. Subclasses add their static options as fields.

    An op broadcasts over leading axes, so `vmap` has only to add one.
    """

    # Whether leading axes are added to the operands until all have the same rank.
    shares_rank: ClassVar[bool] = True
    # Whether XLA would split the reference badly under an Auto mesh, so that we split it ourselves.
    partitions_reference: ClassVar[bool] = False
    # The op's kernels. Without any, XLA runs the reference.
    kernels: ClassVar[Declaration | None] = None
    # The operands and results that are the same on all the devices of `shared_axes`.
    replicated: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:
        # The op in jnp. It takes the operands by keyword, and defines the results' types.
        reference: ClassVar[Callable[..., Arrays]]

        @property  # At run time, a property would keep a subclass from making this a field.
        def name(self) -> str:
            """What `explain` and the kernels' names call the op."""

    @property
    def shared_axes(self) -> dict[MeshAxis, int]:
        """The manual mesh axes, with their sizes, whose devices work on this call together."""
        return {}

    def evaluate(self, operands: Arrays) -> Arrays:
        """Run the reference."""
        return self.reference(**operands)

    def in_steps(self) -> Callable[..., Arrays] | None:
        """If the op is made of other ops, return the function that applies them.

        That function takes an `Apply`, and then the operands by keyword.
        """
        return None

    def describe(self, operands: Types, results: Types, card: Card) -> Call:
        """Return what a back end needs to know about one call of this op."""
        return Call(self.name, self.declaration(), vars(self), operands, results, card)

    def declaration(self) -> Declaration:
        if self.kernels is None:
            raise TypeError(f"{type(self).__name__} declares no kernels.")
        return self.kernels

    def specs(self, arrays: Types, given: Specs, mesh: Mesh) -> Specs:
        """Decide how to split all the `arrays` over `mesh`, `given` how the operands arrive."""
        raise NotImplementedError

    def factors(self, arrays: Types) -> Mapping[str, list[str | None]]:
        """Name each axis of each array. Under an Auto mesh, XLA splits axes of one name alike."""
        raise NotImplementedError

    def summed_over(self, name: str, specs: Specs, mesh: Mesh) -> MeshAxes:
        """Return the mesh axes along which devices add up their shares of the result `name`."""
        return ()

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        """Compute one device's results from its shards of the operands."""
        raise NotImplementedError

    def other_collectives(self, specs: Specs, mesh: Mesh) -> list[str]:
        """Describe, for `explain`, what `on_device` exchanges apart from the sums of results."""
        return []

    def exchanges(self) -> list[str] | None:
        """Describe what the devices of `shared_axes` exchange, unless it is a row's statistics."""
        return None

    def for_derivatives(self) -> "Op":
        """Return an op that computes the same function, and whose reference JAX differentiates."""
        return self

    def without_idle_axes(self) -> "Op":
        """Return the op without those `shared_axes` that have a single device."""
        return self

    def on_cpu(self) -> "Op":
        """Return an op that computes the same function in the way that suits a CPU."""
        return self

    def batched(self, mapped: Sequence[str], operands: Arrays) -> "tuple[Op, Arrays]":
        """Return the op and the operands that stand for this call under `vmap`.

        Every operand has a new leading axis, whose length is 1 unless the operand is `mapped`.
        """
        return self, operands


class Differentiable(Op):
    """An op that has a backward op. Any other op is differentiated through its reference."""

    # The results that have derivatives. The others are constants to autodiff, such as indices, or
    # statistics that are saved for the backward op. A backward reference that reads such a
    # statistic has to supply its derivative itself.
    differentiable: ClassVar[tuple[str, ...]] = ("y",)
    # The names under which a remat policy finds some of the arrays that `keeps` lists.
    checkpoint_names: ClassVar[Mapping[str, str]] = {}

    def saving(self, wanted: Wanted) -> Op:
        """Return the op to run forwards when `backward` will follow. It may have more results."""
        return self

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        """Name the operands and results that `backward` needs. A call may lack some of them."""
        raise NotImplementedError

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        """Compute the wanted gradients, as `dx` for `x`.

        `kept` holds what `keeps` names, and the cotangent `dy` of each differentiable result `y`.
        """
        raise NotImplementedError


class Record(NamedTuple):
    """One line of `explain`'s table."""

    op: str
    shape: tuple[int, ...]
    dtype: DType
    implementation: str
    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Log:
    """The records that lowering has made for one call of `explain`."""

    records: list[Record]
    lacks_devices: bool = False  # Whether the program's mesh is abstract, and cannot be compiled.


@dataclasses.dataclass(frozen=True)
class Request:
    """The primitive's one parameter, which holds all of a call but its arrays."""

    op: Op
    operands: tuple[str, ...]  # The operands' names. The first is the main operand.
    implementation: str | None
    partition: bool  # Whether to keep the kernels under an Auto mesh.

    # Lowering hands the rest down to the calls that one device makes.
    card: Card | None = None
    collectives: tuple[str, ...] = ()  # What `explain` says about the traffic between devices.
    is_later_step: bool = False
    log: Log | None = dataclasses.field(default=None, repr=False)

    def named(self, values: Iterable[Value]) -> dict[str, Value]:
        """Pair the operands' names with one value for each."""
        return dict(zip(self.operands, values, strict=True))
