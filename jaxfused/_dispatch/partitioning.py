"""Under an Auto mesh, XLA calls back while it compiles, with the shardings that it has chosen.

JAX names such a callback by its address, so that no second process finds the program in the
compilation cache. Here its name is a hash of all that decides what it returns. It depends on no
mesh, since asking JAX for the devices would forbid abstract meshes in every program with an op.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import os
import pathlib
from collections.abc import Iterator, Sequence

import jax
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxlib.xla_client import HloSharding

from jaxfused._dispatch import compat, explain, hook
from jaxfused._dispatch.op import Log, Request
from jaxfused._dispatch.partly_manual import PartlyManual
from jaxfused._dispatch.reference import array_types, axes_in
from jaxfused._dispatch.sharding import on_one_device


def over_auto_mesh(
    ctx: compat.Context, values: Sequence[ir.Value], request: Request
) -> Sequence[ir.Value]:
    """Lower a call as an operation that XLA replaces, once it has chosen the shardings."""
    arrays = array_types(request, compat.shaped(ctx.avals_in))
    devices, around = hook.device_count(ctx), PartlyManual.around(ctx)
    # The callback runs later, when neither the card nor this setting can be looked up.
    request = dataclasses.replace(request, card=compat.target_card(ctx))
    x64 = jax.enable_x64.value
    facts = request, arrays, devices, around, x64, ctx.module_context.platforms, _installation()
    key = hook.KEY_PREFIX + hashlib.sha256(repr(facts).encode()).hexdigest()

    def partition(
        unused_mesh: object,
        shardings: Sequence[HloSharding],
        unused_results: object,
        log: Log | None = None,
    ) -> hook.Partitioned:
        if around:
            mesh, (group, decoded, probe) = around.mesh, around.decode(shardings)
        else:
            mesh, decoded = _decode(shardings, devices)
            group = mesh
        given = {
            name: axes_in(spec or PartitionSpec(), arrays[name].ndim)
            for name, spec in request.named(decoded).items()
        }
        specs = request.op.specs(arrays, given, mesh)
        logged = dataclasses.replace(request, log=log)
        local, in_specs, out_specs = on_one_device(logged, given, specs, mesh)
        local = hook.without_locations(jax.enable_x64(x64)(local))
        results = [NamedSharding(group, spec) for spec in out_specs]
        operands = tuple(NamedSharding(group, spec) for spec in in_specs)
        if around:
            return mesh, lambda *arrays: local(*arrays[:-1]), results, (*operands, probe)
        return mesh, local, results, operands

    factors = list(request.op.factors(arrays).values())
    if around:
        factors.insert(len(values), [None] * len(around.free))
        values = [*values, around.probe(ctx)]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, around.probe_type])
    return hook.call_back(ctx, values, partition, _sharding_rule(factors, len(values)), key)


def _sharding_rule(factors: Sequence[Sequence[str | None]], operands: int) -> str:
    """Write the op's axes in Shardy's notation, such as "axis2 axis1, own0 own1 -> axis2 axis1"."""
    unique = (f"own{number}" for number in itertools.count())
    terms = [" ".join(factor or next(unique) for factor in own) for own in factors]
    return f"{', '.join(terms[:operands])} -> {', '.join(terms[operands:])}"


@functools.cache
def _installation() -> list[str | None]:
    """Identify the code that makes the kernels. A checkout keeps its version, so hash it too."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    versions = [
        package.version
        for name in ("jaxfused", "jax", "jax-triton", "triton")
        for package in importlib.metadata.distributions(name=name)
    ]
    return [source, *versions, os.environ.get("TRITON_INTERPRET")]


def _factorisations(number: int) -> Iterator[tuple[int, ...]]:
    """Yield the prime factors of `number`, in every order."""
    if number == 1:
        yield ()
    primes: list[int] = []
    for divisor in range(2, number + 1):
        if number % divisor == 0 and all(divisor % prime for prime in primes):
            primes.append(divisor)
            for rest in _factorisations(number // divisor):
                yield (divisor, *rest)


def _decode(
    shardings: Sequence[HloSharding], devices: int
) -> tuple[AbstractMesh, list[PartitionSpec | None]]:
    """Find a mesh on which XLA's `shardings` have specs, and return it with those.

    The user's mesh is not known here, but any mesh is a grouping of axes of prime sizes. If no
    mesh suits all the shardings, the earlier operands count most.
    """
    candidates = []
    for sizes in _factorisations(devices):
        names = tuple(f"{explain.UNNAMED}{number}" for number in range(len(sizes)))
        mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))
        candidates.append((mesh, [hook.spec_on(mesh, sharding) for sharding in shardings]))
    return max(candidates, key=lambda candidate: [spec is not None for spec in candidate[1]])
