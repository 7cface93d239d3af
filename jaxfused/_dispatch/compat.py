"""What dispatch needs to know about the program being lowered, and the settings it traces under."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxfused._dispatch import private
from jaxfused._kernels import cards
from jaxfused._kernels.cards import Card
from jaxfused._kernels.types import MeshAxis

Context = mlir.LoweringRuleContext
Result = TypeVar("Result")

NO_MESH = jax.sharding.AbstractMesh((), ())

_CHECK_VMA = private.Name("config._check_vma")
_CONSTANT_FOLDING = private.Name("config.eager_constant_folding")
_EXTEND_AXES = private.Name("core.extend_axis_env_nd")
_DEVICES_STARTED = private.Name("xla_bridge.backends_are_initialized")
_LOWERED_WITH_DEVICES = private.Name("dispatch.prim_requires_devices_during_lowering")


def shaped(avals: Sequence[AbstractValue]) -> list[ShapedArray]:
    """Narrow the types that JAX hands to a rule. Our primitives take and return only arrays."""
    return [aval for aval in avals if isinstance(aval, ShapedArray)]


def _gpu(ctx: Context) -> jax.Device | None:
    """Return one of the GPUs that the program is for."""
    backend = ctx.module_context.backend
    if not (backend and backend.platform == "gpu"):
        return None
    devices = getattr(ctx.module_context.axis_context, "device_assignment", None)
    return next(iter(devices or backend.local_devices()), None)


def target_card(ctx: Context) -> Card | None:
    """Return the NVIDIA card that a program is being lowered for, if it is known."""
    gpu = _gpu(ctx)
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract and not (gpu and gpu.device_kind == abstract.device_kind):
        return cards.by_name(abstract.device_kind)
    capability = getattr(gpu, "compute_capability", "").replace(".", "")
    if gpu is None or not capability.isdigit():  # AMD's cards have names such as "gfx942" here.
        return None
    return cards.present(gpu.device_kind, int(capability), gpu.core_count)


def has_mixed_cards() -> bool:
    """Whether this process has devices of several kinds or sizes."""
    # Where JAX can say that no device has started, tracing alone starts none.
    if _DEVICES_STARTED.exists() and not _DEVICES_STARTED.get()():
        return False
    kinds = {(d.device_kind, getattr(d, "core_count", 0)) for d in jax.local_devices()}
    return len(kinds) > 1


def lower_with_devices(primitive: Primitive) -> None:
    """Have JAX tell `primitive`'s lowering rule the devices, and so which card it is for."""
    if _LOWERED_WITH_DEVICES.exists():
        _LOWERED_WITH_DEVICES.get().add(primitive)


def mixed_cards_obstacle() -> str | None:
    """Say why `target_card` may name the wrong one of this machine's cards, if it may."""
    reason = private.missing("tell different cards apart", _LOWERED_WITH_DEVICES)
    return reason if reason and has_mixed_cards() else None


@contextlib.contextmanager
def kernel_tracing(ctx: Context) -> Iterator[None]:
    """Enter the settings under which a kernel is traced and lowered."""
    with contextlib.ExitStack() as settings:
        # Pallas asks the default device which card to compile for, and that may be a CPU.
        if gpu := _gpu(ctx):
            settings.enter_context(jax.default_device(gpu))
        # `jax.ensure_compile_time_eval` would run a kernel's `program_id` on the spot.
        if _CONSTANT_FOLDING.exists():
            settings.enter_context(_CONSTANT_FOLDING.get()(False))
        # JAX warns while it lowers, so only here can that be silenced for our kernels alone.
        settings.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def is_export(ctx: Context) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_for_cpu(ctx: Context) -> bool:
    return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)


def is_one_device(ctx: Context) -> bool:
    """Whether the code being lowered is all that one device runs, with nothing left to split."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return all(size == 1 or axis in context.manual_axes for axis, size in sizes.items())
    return getattr(context, "num_devices", 1) == 1


def on_shards(axes: Mapping[MeshAxis, int], work: Callable[[], Result]) -> Result:
    """Call `work` as one device's code: it may use collectives over `axes`, with no `check_vma`."""
    if _EXTEND_AXES.exists() and _CHECK_VMA.exists():
        with _EXTEND_AXES.get()(axes.items()), _CHECK_VMA.get()(False):
            return work()

    # The public way to both settings is to be traced by `make_jaxpr` and by `shard_map`.
    results: list[Result] = []
    mesh = jax.sharding.get_abstract_mesh()

    def body() -> None:
        with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(mesh):
            results.append(work())

    one_device = jax.sharding.AbstractMesh((1,), ("jaxfused_unchecked",))
    unchecked = jax.shard_map(body, mesh=one_device, in_specs=(), out_specs=None, check_vma=False)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        jax.make_jaxpr(unchecked, axis_env=list(axes.items()))()
    return results[0]


def checks_varying_axes() -> bool:
    """Whether the code being traced is inside a `shard_map` with `check_vma=True`."""
    if _CHECK_VMA.exists():
        return _CHECK_VMA.get().value
    # A device's position varies over the mesh, which its type shows only under the check.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return False
    [position] = shaped(jax.make_jaxpr(lambda: lax.axis_index(axes))().out_avals)
    return bool(position.manual_axis_type.varying)


def varying_axes(array: jax.Array) -> frozenset[MeshAxis]:
    return jax.typeof(array).manual_axis_type.varying


def without_varying_axes(avals: Sequence[AbstractValue]) -> list[ShapedArray]:
    return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in shaped(avals)]
