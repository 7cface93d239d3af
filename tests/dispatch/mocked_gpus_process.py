"""Compiles for an Auto mesh of four GPUs, of which XLA imagines three, and runs the real one."""

import jax
import numpy as np

import jaxfused

# Importing the tests' helpers starts the devices.
jax.config.update("jax_mock_gpu_topology", "1x4x1")

from tests.dispatch.meshes import collectives  # noqa: E402
from tests.dispatch.programs import assert_same  # noqa: E402
from tests.support import DEFAULT, ON_HOPPER, normal  # noqa: E402


def step(x, scale, labels):
    def loss(x):
        y = jaxfused.layer_norm(x, scale)
        return jaxfused.softmax_cross_entropy_with_integer_labels(y, labels).sum(), y

    return jax.grad(loss, has_aux=True)(x)


def compiled_for(arrays, spec):
    mesh = jax.sharding.Mesh(jax.devices(), ("all",))
    specs = spec, jax.P(), jax.P(spec[0])
    inputs = [
        jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, s), a.__getitem__)
        for a, s in zip(arrays, specs, strict=True)
    ]
    return jax.jit(step).lower(*inputs).compile(), inputs, jaxfused.explain(step, *inputs)


if __name__ == "__main__":
    arrays = x, scale, labels = normal((2048, 16384)), normal(16384), np.arange(2048, dtype="i")
    compiled, inputs, records = compiled_for(arrays, jax.P("all", None))
    clusters = "mosaic_gpu" if ON_HOPPER else DEFAULT
    assert [r.implementation for r in records] == [clusters, DEFAULT, DEFAULT, clusters], records
    assert not collectives(compiled)
    own = [result.addressable_data(0) for result in compiled(*inputs)]
    assert_same(own, jax.jit(step)(x[:512], scale, labels[:512]))

    compiled, _, records = compiled_for(arrays, jax.P(None, "all"))
    assert {(r.shape, r.implementation) for r in records} == {((2048, 4096), DEFAULT)}, records
    assert set(collectives(compiled)) == {"all-reduce"}
    # jax-triton compresses a kernel's name.
    kernel = "triton_kernel_call" if DEFAULT == "triton" else "jaxfused_cross_entropy_statistics"
    assert kernel in compiled.as_text()
