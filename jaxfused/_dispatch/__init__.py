"""The layer that all ops share: the choice of back end, batching, derivatives and sharding.

A public function checks its arguments and passes an `Op` (op.py) to `apply` (apply.py), which
binds the one primitive (primitive.py). JAX transforms that primitive by the rules below. Its
lowering rule (lowering.py) splits the call over a mesh and picks a back end (backends.py).
"""

import functools

from jax.interpreters import ad, batching, mlir

from jaxfused._dispatch import derivatives, lowering, primitive

_p = primitive.jaxfused_p
_p.multiple_results = True
_p.def_impl(primitive.evaluate)
_p.def_abstract_eval(primitive.abstract_eval)
batching.primitive_batchers[_p] = primitive.batch
ad.primitive_jvps[_p] = derivatives.jvp
ad.primitive_transposes[_p] = derivatives.transpose
mlir.register_lowering(_p, functools.partial(lowering.lower, cuda=False))
mlir.register_lowering(_p, functools.partial(lowering.lower, cuda=True), platform="cuda")
