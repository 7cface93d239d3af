"""What an op tells the shared layer about itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from jaxfused._kernels.call import Arrays

# Applies an op to operands given by keyword, with the caller's choice of back end.
Apply = Callable[..., Arrays]
# The type of each operand whose gradient is needed.
Wanted = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Op:
    """A function of rows. Subclasses add their static options as fields.

    Operands and results go by name and share a rank. A row runs along `axes`, and operands
    broadcast over the other axes. Axes count from the end, so `vmap` leaves an op unchanged.
    """

    axes: tuple[int, ...]

    if TYPE_CHECKING:
        # The op in jnp. It takes the operands by keyword, and defines the results' types.
        reference: ClassVar[Callable[..., Arrays]]

    @property
    def name(self) -> str:
        """What back ends and `explain` call the op."""
        raise NotImplementedError

    @property
    def sums(self) -> Mapping[str, tuple[int, ...]]:
        """The results that are summed over rows, and along which axes."""
        return {}

    @property
    def counted_axis(self) -> int | None:
        """An axis whose position matters. Where it is sharded, operand `first_row` is added."""
        return None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "axes"}


@dataclasses.dataclass(frozen=True)
class DifferentiableOp(Op):
    """An op with a backward op. Other ops are differentiated through their reference."""

    # Other results are constants to autodiff: indices, or statistics saved for the backward op.
    # A backward reference that reads such a statistic has to supply its derivative itself.
    differentiable: ClassVar[tuple[str, ...]]

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        """The operands and results that `backward` needs, where the call has them."""
        raise NotImplementedError

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        """The wanted gradients. `kept` also holds the cotangent of each result `y`, as `dy`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Request:
    """The static half of a call: everything but the arrays."""

    op: Op
    operands: tuple[str, ...]  # The first is the main one.
    implementation: str | None
    partition: bool  # Whether to keep kernels under an Auto mesh.

    def named(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.operands, values, strict=True))
