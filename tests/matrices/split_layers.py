"""An expert layer that a mesh splits, and the plain JAX that it must agree with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused import mixture_of_experts
from tests.dispatch.meshes import (
    AUTO,
    EXPLICIT,
    cpu_mesh,
)
from tests.dispatch.programs import assert_same
from tests.matrices.calls import LAYOUTS, layer, stored_as
from tests.ops.harness import split

HIDDEN = 20
SAME_TOKENS = dict(over_experts="data")
SPLIT_TOKENS = dict(over_experts="data", over_tokens="data")


class Case:
    """A layer, and the mesh axes that split its tokens, experts, features and hidden."""

    def __init__(self, tokens=32, k=4, experts=8, layout="plain", dtype="float32", **axes):
        arguments = stored_as(layer((tokens,), 12, HIDDEN, k, experts, dtype), **LAYOUTS[layout])
        arrays, self.options = split(arguments)
        self.arrays, self.axes = dict(arrays), axes

    def spec(self, name):
        if name in ("x", "weights", "indices"):
            return P(self.axes.get("over_tokens"))
        by_size = {12: "over_features", HIDDEN: "over_hidden", 2 * HIDDEN: "over_hidden"}
        others = (self.axes.get(by_size[size]) for size in self.arrays[name].shape[1:])
        return P(self.axes.get("over_experts"), *others)

    @property
    def specs(self):
        return {name: self.spec(name) for name in self.arrays}

    def function(self, kind=None, check_vma=True, **how):
        def call(arrays, **more):
            return mixture_of_experts(**{"gate": None} | self.options | arrays, **how, **more)

        if kind != "manual":
            return call
        own = functools.partial(call, axis_name=self.axes["over_experts"])
        specs = {"in_specs": (self.specs,), "out_specs": self.spec("x")}
        return jax.shard_map(own, **specs, check_vma=check_vma)

    def compiled(self, kind, transform=None, shape=None, **how):
        """The transformed layer on a mesh, and its arguments there."""
        program = (transform or with_gradients)(self.function(kind, **how))
        with jax.set_mesh(cpu_mesh(AUTO if kind == "auto" else EXPLICIT, shape)):
            arrays = jax.device_put(self.arrays, self.specs)
            return jax.jit(program).lower(arrays).compile(), arrays

    def check(self, kind, transform=None, **how):
        """Compare with plain JAX on one device, and return the compiled program."""
        compiled, arrays = self.compiled(kind, transform, **how)
        assert_same(compiled(arrays), self.expected(transform, how.get("gating")))
        return compiled

    def expected(self, transform=None, gating=None):
        plain = functools.partial(dense_layer, **self.options, gating=gating)
        return jax.device_get(jax.jit((transform or with_gradients)(plain))(self.arrays))

    def explain(self, kind, **how):
        with jax.set_mesh(cpu_mesh(AUTO if kind == "auto" else EXPLICIT)):
            arrays = jax.device_put(self.arrays, self.specs)
            return jaxfused.explain(self.function(kind, **how), arrays)


def dense_layer(arrays, packed, transpose_up, transpose_down, gating, gate=None, gate_bias=None):
    """Every expert on every token, in float32."""
    wide = {name: array.astype("float32") for name, array in arrays.items()}

    def project(rows, name, transposed):
        matrices = wide[name].mT if transposed else wide[name]
        return rows @ matrices + wide.get(f"{name}_bias", np.zeros((1, 1), "f"))[:, None]

    up = project(wide["x"], "up", transpose_up)
    if packed:
        gate, up = jnp.split(up, 2, -1) if packed == "halves" else (up[..., ::2], up[..., 1::2])
    else:
        gate = project(wide["x"], "gate", transpose_up)
    results = project(
        gating(gate, up) if gating else jax.nn.silu(gate) * up, "down", transpose_down
    )
    shares = (jax.nn.one_hot(arrays["indices"], len(up)) * wide["weights"][..., None]).sum(1)
    return (shares.T[..., None] * results).sum(0).astype(arrays["x"].dtype)


def with_gradients(function, frozen=("indices",)):
    def program(arrays):
        free = {name: array for name, array in arrays.items() if name not in frozen}
        y, pull_back = jax.vjp(lambda free: function(arrays | free), free)
        return y, pull_back(jnp.sin(2 * y + 1))

    return program
