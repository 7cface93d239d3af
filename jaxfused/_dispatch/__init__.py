"""The layer all ops share: choice of back end, batching, derivatives and sharding.

Importing it gives the primitive its rules.
"""

import functools

from jax.interpreters import ad, batching, mlir

from jaxfused._dispatch import derivatives, lowering, primitive

for twin in primitive.PRIMITIVES.values():
    twin.multiple_results = True
    twin.def_impl(primitive.evaluate)
    twin.def_abstract_eval(primitive.abstract_eval)
    batching.primitive_batchers[twin] = primitive.batch
    ad.primitive_jvps[twin] = derivatives.jvp
    ad.primitive_transposes[twin] = derivatives.transpose
    mlir.register_lowering(twin, functools.partial(lowering.lower, cuda=False))
    mlir.register_lowering(twin, functools.partial(lowering.lower, cuda=True), platform="cuda")
