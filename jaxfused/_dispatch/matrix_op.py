"""What the ops on matrices share: named axes, from which `vmap` and meshes follow."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
from jax import lax

from jaxfused._dispatch.op import Apply, Op, Specs
from jaxfused._kernels.call import Arrays, Types

TOKENS = "..."


@dataclasses.dataclass(frozen=True)
class Step(Op):
    """A part of a `MatrixOp` that has kernels. It is never mapped, split or differentiated."""

    name: str  # Of the call that it is a part of.

    def specs(self, arrays: Types, given: Specs, mesh: Any) -> Specs:
        return {name: ((),) * array.ndim for name, array in arrays.items()}


@dataclasses.dataclass(frozen=True)
class MatrixOp(Op):
    """A function of tokens and weights, which each device works out in `steps`.

    `layout` names every array's axes, and a gradient `dx` has those of `x`. A result that lacks
    an axis is a sum along it. `vmap` may lead all the arrays with more axes.
    """

    token_rank: int  # How many axes "..." stands for.

    shares_rank = False
    partitions_reference = True  # XLA would gather the tokens, to sort them or to cut chunks.

    if TYPE_CHECKING:
        # Of an `Apply` and the operands, with nothing mapped. Here "..." is a single axis.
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
        return self._words(name).replace(TOKENS, " ".join(self.token_axes)).split()

    def _words(self, name: str) -> str:
        return self.layout[name if name in self.layout else name.removeprefix("d")]

    def _has_tokens(self, name: str) -> bool:
        return self._words(name).startswith(TOKENS)

    def _axes(self, name: str, array: Any) -> list[str]:
        own = self.own_axes(name)
        return [*(f"mapped{number}" for number in range(array.ndim - len(own))), *own]

    def in_steps(self) -> Callable[..., Arrays]:
        return self._mapping

    def _mapping(self, apply: Apply, **operands: Any) -> Arrays:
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
        rank, per_token = self.token_rank, list(filter(self._has_tokens, operands))
        tokens = jnp.broadcast_shapes(*(operands[name].shape[:rank] for name in per_token))

        def flat(array: Any) -> Any:
            rest = array.shape[rank:]
            return jnp.broadcast_to(array, tokens + rest).reshape(math.prod(tokens), *rest)

        results = self.steps(apply, **operands | {name: flat(operands[name]) for name in per_token})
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
        """Mapped tokens that share their weights are more tokens. Anything else is a loop."""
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

    def specs(self, arrays: Types, given: Specs, mesh: Any) -> Specs:
        """The first operand that splits an axis decides, so tokens win over an FSDP weight."""
        factors, splits = self.factors(arrays), dict[str | None, tuple[Any, ...]]()
        for name, own in given.items():
            for axis, size, names in zip(factors[name], arrays[name].shape, own, strict=True):
                unused = tuple(n for n in names if not any(n in s for s in splits.values()))
                if axis and unused and size % math.prod(mesh.shape[n] for n in unused) == 0:
                    splits.setdefault(axis, unused)
        return {name: tuple(splits.get(axis, ()) for axis in factors[name]) for name in arrays}

    def splitting(self, specs: Specs, mesh: Any, axis: str | None = None) -> tuple[Any, ...]:
        """The mesh axes that split one of `layout`'s axes, or any axis."""
        found = (
            mesh_axis
            for name, spec in specs.items()
            for own, names in zip(self.own_axes(name)[::-1], spec[::-1], strict=False)
            for mesh_axis in names
            if axis in (own, None) and mesh.shape[mesh_axis] > 1
        )
        return tuple(dict.fromkeys(found))

    def summed_over(self, name: str, specs: Specs, mesh: Any) -> tuple[Any, ...]:
        done = {*itertools.chain(*specs[name]), *self.shared_axes}
        return tuple(axis for axis in self.splitting(specs, mesh) if axis not in done)

    def on_device(self, apply: Apply, specs: Specs, mesh: Any, operands: Arrays) -> Arrays:
        results = apply(self, **operands)
        return {
            name: lax.psum(a, self.summed_over(name, specs, mesh)) for name, a in results.items()
        }
