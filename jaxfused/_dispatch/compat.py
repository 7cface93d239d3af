"""What dispatch needs of JAX's internals, and where JAX's versions differ in it."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfused._kernels.call import H100, Card

# For compiling ahead of time, when only the card's name is known. The first prefix counts.
_ABSENT_CARDS = (
    Card("NVIDIA H100 PCIe", capability=90, multiprocessors=114),
    H100,
    Card("NVIDIA H200", capability=90, multiprocessors=132),
    Card("NVIDIA GH200", capability=90, multiprocessors=132),
    Card("NVIDIA A100", capability=80, multiprocessors=108),
    Card("NVIDIA B200", capability=100, multiprocessors=148),
    Card("Tesla T4", capability=75, multiprocessors=40),
)


def _gpu(ctx: mlir.LoweringRuleContext) -> Any:
    backend: Any = ctx.module_context.backend
    is_gpu = backend and backend.platform == "gpu"
    return next(iter(backend.local_devices()), None) if is_gpu else None


def target_card(ctx: mlir.LoweringRuleContext) -> Card | None:
    """The NVIDIA card that a program is being lowered for, if it is known."""
    gpu, abstract = _gpu(ctx), jax.sharding.get_abstract_mesh().abstract_device
    if abstract and not (gpu and gpu.device_kind == abstract.device_kind):
        return next((c for c in _ABSENT_CARDS if abstract.device_kind.startswith(c.name)), None)
    if not hasattr(gpu, "compute_capability"):
        return None
    return Card(gpu.device_kind, int(gpu.compute_capability.replace(".", "")), gpu.core_count)


@contextlib.contextmanager
def kernel_tracing(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    """The settings under which a kernel is traced and lowered."""
    from jax._src import config

    with (
        # Pallas asks the default device which card to compile for, and that may be a CPU.
        jax.default_device(_gpu(ctx) or config.default_device.value),
        config._check_vma(False),
        warnings.catch_warnings(),
    ):
        # JAX raises this while lowering, so only here can it be silenced for our kernels alone.
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the code being lowered is all that one device runs, with nothing left to split."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(size == 1 or axis in context.manual_axes for axis, size in sizes.items())
    return getattr(context, "num_devices", 1) == 1


def can_custom_partition(ctx: mlir.LoweringRuleContext) -> bool:
    context = ctx.module_context.axis_context
    return isinstance(context, mlir.ShardingContext) and bool(context.device_assignment)


def lower_with_devices(primitive: Primitive) -> None:
    """Have JAX tell `primitive`'s lowering rule the devices, as `custom_partitioning` needs."""
    from jax._src import dispatch

    dispatch.prim_requires_devices_during_lowering.add(primitive)


def varying_axes(value: Any) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def without_varying_axes(avals: Sequence[Any]) -> list[Any]:
    return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]
