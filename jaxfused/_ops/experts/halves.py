"""Matrices that are packed in halves, where a mesh splits their columns.

The first devices then hold only gate's columns, and the last ones only up's. To get the matching
columns of both, the devices trade halves of their shards, so none receives more than it holds.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._dispatch.op import MeshAxes
from jaxfused._kernels.types import Mesh


def traded(shard: jax.Array, axis: int, mesh: Mesh, over: MeshAxes, back: bool) -> jax.Array:
    """Turn a shard of `[gate | up]` into `[gate's shard | up's shard]`, or `back`."""
    # `ppermute` numbers the devices in the mesh's order of axes, whatever order it is given.
    axes = tuple(name for name in mesh.axis_names if name in over)
    sizes = [mesh.shape[name] for name in axes]
    numbers = np.arange(np.prod(sizes)).reshape(sizes)
    holders = numbers.transpose([axes.index(name) for name in over]).ravel().tolist()

    halves = jnp.split(shard, 2, axis)
    received = [jnp.zeros_like(half) for half in halves]
    for half, projection in itertools.product(range(2), repeat=2):
        routes = []
        for position, holder in enumerate(holders):
            part_of, wanted_at = divmod(2 * position + half, len(holders))
            if part_of == projection:
                route = holder, holders[wanted_at]
                routes.append(route[::-1] if back else route)
        source, target = (projection, half) if back else (half, projection)
        # A device to which no route leads receives zeros.
        received[target] += lax.ppermute(halves[source], axes, routes)
    return jnp.concatenate(received, axis)
