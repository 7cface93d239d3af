"""What dispatch needs of JAX's internals, and where JAX's versions differ in it."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfused._kernels import cards
from jaxfused._kernels.cards import Card


def _gpu(ctx: mlir.LoweringRuleContext) -> Any:
    """A GPU that the program is for."""
    backend: Any = ctx.module_context.backend
    if not (backend and backend.platform == "gpu"):
        return None
    devices = getattr(ctx.module_context.axis_context, "device_assignment", None)
    return next(iter(devices or backend.local_devices()), None)


def target_card(ctx: mlir.LoweringRuleContext) -> Card | None:
    """The NVIDIA card that a program is being lowered for, if it is known."""
    gpu, abstract = _gpu(ctx), jax.sharding.get_abstract_mesh().abstract_device
    if abstract and not (gpu and gpu.device_kind == abstract.device_kind):
        return cards.by_name(abstract.device_kind)
    capability = getattr(gpu, "compute_capability", "").replace(".", "")  # AMD's is "gfx942".
    if not capability.isdigit():
        return None
    return cards.present(gpu.device_kind, int(capability), gpu.core_count)


def has_mixed_cards() -> bool:
    from jax._src import xla_bridge

    if not xla_bridge.backends_are_initialized():  # Tracing alone must start no device.
        return False
    return len({(d.device_kind, getattr(d, "core_count", 0)) for d in jax.local_devices()}) > 1


@contextlib.contextmanager
def kernel_tracing(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    """The settings under which a kernel is traced and lowered."""
    from jax._src import config

    with (
        # Pallas asks the default device which card to compile for, and that may be a CPU.
        jax.default_device(_gpu(ctx) or config.default_device.value),
        config._check_vma(False),
        # `jax.ensure_compile_time_eval` would run a kernel's `program_id` on the spot.
        config.eager_constant_folding(False),
        warnings.catch_warnings(),
    ):
        # JAX raises this while lowering, so only here can it be silenced for our kernels alone.
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_for_cpu(ctx: mlir.LoweringRuleContext) -> bool:
    return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)


def is_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the code being lowered is all that one device runs, with nothing left to split."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(size == 1 or axis in context.manual_axes for axis, size in sizes.items())
    return getattr(context, "num_devices", 1) == 1


@contextlib.contextmanager
def on_shards(axes: dict[Any, int]) -> Iterator[None]:
    """The settings under which collectives over `axes` are traced for their own sake."""
    from jax._src import config, core

    with core.extend_axis_env_nd(axes.items()), config._check_vma(False):
        yield


def checks_varying_axes() -> bool:
    from jax._src import config

    return config._check_vma.value


def lower_with_devices(primitive: Primitive) -> None:
    """Have JAX tell `primitive`'s lowering rule the devices, and so which card it is for."""
    from jax._src import dispatch

    dispatch.prim_requires_devices_during_lowering.add(primitive)


def varying_axes(value: Any) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def without_varying_axes(avals: Sequence[Any]) -> list[Any]:
    return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]
