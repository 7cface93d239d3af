"""Names for the kinds of value that all layers of the package pass around."""

from collections.abc import Hashable
from typing import TypeAlias

import jax
import numpy as np

DType: TypeAlias = np.dtype
# A position or a count, which is a Python number where it is known while tracing.
Index: TypeAlias = int | np.integer | jax.Array
# A factor or a term that may be a Python number, such as the 1 that stands for no scale.
Scalar: TypeAlias = float | jax.Array
# The length of an axis. Under `jax.export` it may be symbolic, which JAX gives no public type, so
# code that needs the number tests `isinstance(size, int)`.
Size: TypeAlias = int
MeshAxis: TypeAlias = Hashable
Mesh: TypeAlias = jax.sharding.Mesh | jax.sharding.AbstractMesh
