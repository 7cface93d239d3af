"""The expert layer as ops for the dispatch layer: what one device does with its arrays."""

import dataclasses
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply, Differentiable, Op, Specs, Wanted
from jaxfused._kernels.call import Arrays
from jaxfused._kernels.types import DType, Mesh, Size
from jaxfused._ops.experts import rounds
from jaxfused._ops.experts.gating import Gating
from jaxfused._ops.experts.meshes import SAVED, OnAMesh
from jaxfused._ops.experts.passes import Passes


@dataclass(frozen=True)
class _Pass(OnAMesh):
    precision: lax.Precision
    gating: Gating
    # Whether JAX itself differentiates this pass, for a forward-mode or a higher derivative. It
    # cannot transpose a loop of a traced length, nor follow saved rows through a mesh. So such a
    # pass has room for all pairs, and computes the pre-activations again.
    is_differentiated: bool = dataclasses.field(default=False, kw_only=True)

    def for_derivatives(self) -> Op:
        return dataclasses.replace(self, is_differentiated=True)

    def _passes(self, apply: Apply, operands: Arrays) -> Passes:
        factors = ("x", "dy", "gate", "up", "down")
        arrays = {n: a.astype(self.dtype) if n in factors else a for n, a in operands.items()}
        arrays = self.split.gathered(arrays)
        return Passes(apply, self.name, self.precision, self.gating, self.storage, arrays)

    def _room(self, passes: Passes, tokens: Size) -> Size:
        """Return how many rows the first round has. See `rounds.py`."""
        pairs = passes.arrays["indices"].size
        if self.is_differentiated:
            return pairs
        return rounds.room_for(pairs, self.split.parts, tokens * self.saved_slots)

    def _arrangement(self, tokens: Size) -> int:
        """Return a fingerprint of the order in which this device saves its pre-activations.

        It is 0 for the order of the pairs, which is the same under every split. Any other is odd.

        The backward pass compares its own with the forward pass's, because XLA may split the
        two differently, and `vmap` may give them different tokens.
        """
        if self.split.parts == 1:
            return 0
        return zlib.crc32(repr((self.partition, tokens)).encode()) >> 1 | 1


@dataclass(frozen=True)
class Forward(_Pass):
    """The forward pass, which also returns the pre-activations for a backward pass."""

    name = "mixture_of_experts"
    is_per_token = True
    saves: ClassVar[bool] = True

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        passes, tokens = self._passes(apply, operands), operands["x"].shape[0]
        room = self._room(passes, tokens)
        if self.split.parts == 1 or (room == passes.arrays["indices"].size and not self.saves):
            y, saved = passes.forward(passes.line_up(must_sort=self.saves), self.saves)
        else:
            y, saved = rounds.forward(passes, room, self.saves)

        results = self.split.sent_back({"y": y})
        if saved and self.saved_slots != 0:
            for name, rows in saved.items():
                own = rows[: tokens * self.saved_slots]
                results[name] = own.reshape(tokens, *self._saved_shape(operands))
            results["arrangement"] = jnp.full(tokens, self._arrangement(tokens), jnp.int32)
        return results

    def _saved_shape(self, operands: Arrays) -> tuple[Size, ...]:
        """Return the shape of one token's part of a saved array."""
        hidden = operands["down"].shape[-1 if self.storage.transpose_down else -2]
        return self.saved_slots, len(self.storage.projections) // len(self.storage.saved), hidden

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        """Fill in the saved arrays where a device saves nothing. XLA drops those that go unread."""
        results = super().on_device(apply, specs, mesh, operands)
        if "arrangement" in specs and "arrangement" not in results:
            tokens = results["y"].shape[:-1]
            zeros = jnp.zeros((*tokens, *self._saved_shape(operands)), self.dtype)
            results |= dict.fromkeys(self.storage.saved, zeros)
            results["arrangement"] = jnp.full(tokens, -1, jnp.int32)
        return results


@dataclass(frozen=True)
class Layer(Forward, Differentiable):
    """The op that a call starts with. Only a derivative makes it save anything."""

    saves = False
    checkpoint_names: ClassVar[Mapping[str, str]] = dict.fromkeys(SAVED, "jaxfused_pre_activations")

    def saving(self, wanted: Wanted) -> Forward:
        return Forward(**vars(self))

    def keeps(self, wanted: Wanted) -> tuple[str, ...]:
        return "x", "weights", "indices", *self.storage.axes, *SAVED

    def backward(self, apply: Apply, wanted: Wanted, kept: Arrays) -> Arrays:
        return apply(Backward(**vars(self), wanted=tuple(wanted)), **kept)


@dataclass(frozen=True)
class Backward(_Pass):
    """The backward pass, which returns the gradients of the `wanted` operands."""

    wanted: tuple[str, ...]

    name = "mixture_of_experts_backward"

    def steps(self, apply: Apply, **operands: jax.Array) -> Arrays:
        wanted = {name: operands[name].dtype for name in self.wanted}
        tokens = operands["x"].shape[0]
        saved, in_order = self._saved(operands, tokens)
        arrays = {name: array for name, array in operands.items() if name not in SAVED}
        if self.split.token_axes and not self.is_differentiated:
            # Without this, XLA merges the two passes' all-gathers. Every layer would then keep what
            # it has gathered until its backward pass.
            arrays = lax.optimization_barrier(arrays)
        passes = self._passes(apply, arrays)

        if self.split.parts > 1:
            room = self._room(passes, tokens)
            gradients = rounds.backward(passes, room, saved, in_order, wanted)
        else:
            gradients = _backward_on_all_pairs(passes, saved, in_order, wanted)
        return self.split.sent_back(gradients)

    def _saved(self, operands: Arrays, tokens: Size) -> tuple[Arrays, jax.Array | None]:
        """Return the saved rows, and whether they are in this pass's order.

        The latter is None where it is known while tracing that they are.
        """
        if self.is_differentiated or self.saved_slots == 0:
            return {}, None
        *_, projections, hidden = operands[self.storage.saved[0]].shape
        shape = tokens * self.saved_slots, projections * hidden
        saved = {name: operands[name].reshape(shape) for name in self.storage.saved}
        if self.split.parts == 1 and not self.may_differ:
            return saved, None
        return saved, (operands["arrangement"] == self._arrangement(tokens)).all()


def _backward_on_all_pairs(
    passes: Passes, saved: Arrays, in_order: jax.Array | None, wanted: Mapping[str, DType]
) -> Arrays:
    rows = passes.line_up()
    if not saved:
        saved = passes.pre_activations(rows)
    elif in_order is not None:
        # This loop takes one turn if the saved rows are out of order, and otherwise none. A `cond`
        # would copy them either way. Adding `turn`, which is 0, keeps the work inside the loop.
        def again(turn: jax.Array, _: Arrays) -> Arrays:
            return passes.pre_activations(rows._replace(edges=rows.edges + turn))

        saved = lax.fori_loop(jnp.int32(0), (~in_order).astype(jnp.int32), again, saved)
    return passes.backward(rows, saved, wanted)
