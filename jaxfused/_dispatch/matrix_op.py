"""What the ops on matrices share: named axes, from which `vmap` and meshes follow."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply, MeshAxes, Op, Specs
from jaxfused._kernels.call import Arrays, Types
from jaxfused._kernels.types import Mesh, MeshAxis

TOKENS = "..."


@dataclasses.dataclass(frozen=True)
class Step(Op):
    """A part of a `MatrixOp` that has kernels. It is never mapped, split or differentiated."""

    name: str  # The name of the op that this is a step of.

    def specs(self, arrays: Types, given: Specs, mesh: Mesh) -> Specs:
        return {name: ((),) * array.ndim for name, array in arrays.items()}


@dataclasses.dataclass(frozen=True)
class MatrixOp(Op):
    """A function of tokens and weights, which each device works out in `steps`.

    `layout` names every array's axes, as in `{"x": "... features"}`, where "..." stands for the
    axes of the tokens. A gradient `dx` has the axes of `x`. A result that lacks an axis is a sum
    along it. Under `vmap`, all the arrays have more leading axes than `layout` names.
    """

    token_rank: int  # How many axes "..." stands for.

    shares_rank = False
    partitions_reference = True  # XLA would gather the tokens, to sort them or to cut chunks.

    if TYPE_CHECKING:
        # This method takes an `Apply` and the operands by keyword, and applies the op's steps. It
        # sees no axis of `vmap`, and the tokens' axes are flattened into one.
        steps: ClassVar[Callable[..., Arrays]]

    @property
    def layout(self) -> Mapping[str, str]:
        raise NotImplementedError

    @property
    def whole(self) -> Sequence[str]:
        """The axes that each device needs all of."""
        return ()

    @property
    def token_axes(self) -> list[str]:
        return [f"token{number}" for number in range(self.token_rank)]

    def own_axes(self, name: str) -> list[str]:
        """Name an array's axes, apart from those that `vmap` has added."""
        return self._words(name).replace(TOKENS, " ".join(self.token_axes)).split()

    def _words(self, name: str) -> str:
        return self.layout[name if name in self.layout else name.removeprefix("d")]

    def _has_tokens(self, name: str) -> bool:
        return self._words(name).startswith(TOKENS)

    def _axes(self, name: str, array: jax.ShapeDtypeStruct) -> list[str]:
        own = self.own_axes(name)
        return [*(f"mapped{number}" for number in range(array.ndim - len(own))), *own]

    def in_steps(self) -> Callable[..., Arrays]:
        return self._mapping

    def _mapping(self, apply: Apply, **operands: jax.Array) -> Arrays:
        """Run the steps in a loop over each axis that `vmap` has added."""
        main, array = next(iter(operands.items()))
        if array.ndim == len(self.own_axes(main)):
            return self._flattening(apply, operands)
        shared = {name: a[0] for name, a in operands.items() if a.shape[0] == 1}

        def one(own: Arrays) -> Arrays:
            return self._mapping(apply, **(operands | shared | own))

        if mapped := {name: a for name, a in operands.items() if name not in shared}:
            return lax.map(one, mapped)
        return {name: result[None] for name, result in one({}).items()}

    def _flattening(self, apply: Apply, operands: Arrays) -> Arrays:
        """Run the steps with the tokens along one axis."""
        rank = self.token_rank
        per_token = list(filter(self._has_tokens, operands))
        tokens = jnp.broadcast_shapes(*(operands[name].shape[:rank] for name in per_token))

        def flat(array: jax.Array) -> jax.Array:
            rest = array.shape[rank:]
            return jnp.broadcast_to(array, tokens + rest).reshape(math.prod(tokens), *rest)

        flattened = operands | {name: flat(operands[name]) for name in per_token}
        results = self.steps(apply, **flattened)
        return self.unflattened(results, tokens)

    def unflattened(self, results: Arrays, tokens: tuple[int, ...]) -> Arrays:
        return {
            name: result.reshape(tokens + result.shape[1:]) if self._has_tokens(name) else result
            for name, result in results.items()
        }

    @property
    def is_per_token(self) -> bool:
        """Whether no token's results depend on the other tokens."""
        return False

    def batched(self, mapped: Sequence[str], operands: Arrays) -> tuple[Op, Arrays]:
        """Treat mapped tokens that share their weights as more tokens. The rest become a loop."""
        is_first = all(a.ndim == 1 + len(self.own_axes(name)) for name, a in operands.items())
        if not (self.is_per_token and is_first and all(map(self._has_tokens, mapped))):
            return self, operands
        unmapped = {name: a[0] for name, a in operands.items() if not self._has_tokens(name)}
        return dataclasses.replace(self, token_rank=self.token_rank + 1), operands | unmapped

    def factors(self, arrays: Types) -> Mapping[str, list[str | None]]:
        return {
            name: [
                None if size == 1 or axis in self.whole else axis
                for axis, size in zip(self._axes(name, array), array.shape, strict=True)
            ]
            for name, array in arrays.items()
        }

    def specs(self, arrays: Types, given: Specs, mesh: Mesh) -> Specs:
        """Split each axis like the first operand that splits it. Tokens thus win over weights."""
        factors = self.factors(arrays)
        splits: dict[str | None, MeshAxes] = {}
        for name, own in given.items():
            for axis, size, names in zip(factors[name], arrays[name].shape, own, strict=True):
                unused = tuple(n for n in names if not any(n in s for s in splits.values()))
                if axis and unused and size % math.prod(mesh.shape[n] for n in unused) == 0:
                    splits.setdefault(axis, unused)
        return {name: tuple(splits.get(axis, ()) for axis in factors[name]) for name in arrays}

    def splitting(self, specs: Specs, mesh: Mesh, axis: str | None = None) -> MeshAxes:
        """Return the mesh axes that split one of `layout`'s axes, or by default any of them."""
        found: list[MeshAxis] = []
        for name, spec in specs.items():
            # The axes are paired from the end, which leaves out those that `vmap` has added.
            for own, names in zip(reversed(self.own_axes(name)), reversed(spec), strict=False):
                if axis is None or axis == own:
                    found += [mesh_axis for mesh_axis in names if mesh.shape[mesh_axis] > 1]
        return tuple(dict.fromkeys(found))

    def resplit(self, specs: Specs, **splits: MeshAxes) -> Specs:
        """Return `specs`, with some of `layout`'s axes split over the given mesh axes instead."""
        changed = {}
        for name, spec in specs.items():
            own = self.own_axes(name)
            axes = [""] * (len(spec) - len(own)) + own
            changed[name] = tuple(map(splits.get, axes, spec))
        return changed

    def summed_over(self, name: str, specs: Specs, mesh: Mesh) -> MeshAxes:
        done = {*itertools.chain(*specs[name]), *self.shared_axes}
        return tuple(axis for axis in self.splitting(specs, mesh) if axis not in done)

    def on_device(self, apply: Apply, specs: Specs, mesh: Mesh, operands: Arrays) -> Arrays:
        results = apply(self, **operands)
        return {
            name: lax.psum(a, self.summed_over(name, specs, mesh)) for name, a in results.items()
        }
