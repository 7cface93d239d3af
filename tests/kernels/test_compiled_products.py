"""The matrix kernels of real models, compiled for each generation of card. This needs no card.

Each program is lowered through jax-triton as it is on a GPU, and the PTX is given to the `ptxas`
that comes with Triton. A failure lists every kernel of the program that has the fault.
"""

import dataclasses
import functools
import pathlib
import re
import subprocess
import tempfile
from unittest import mock

import jax
import pytest

import jaxfused
from jaxfused._dispatch import compat
from jaxfused._kernels import cards
from tests.support import HAS_TRITON, abstract_h100

if not HAS_TRITON:
    pytest.skip("needs jax-triton and JAX's CUDA plugin", allow_module_level=True)
jax_triton = pytest.importorskip("jax_triton", "0.4", "a GPU install gets 0.4 or newer")

from triton.backends.nvidia.compiler import CUDABackend, get_ptxas  # noqa: E402

from jaxfused._kernels.triton import backend  # noqa: E402

# Each card, and the most shared memory that NVIDIA's programming guide allows one of its blocks.
CARDS = {
    "sm_80": (cards.present("NVIDIA A100", 80, 108), 163 * 1024),
    "sm_86": (cards.present("NVIDIA A10", 86, 72), 99 * 1024),
    "sm_90": (cards.present("NVIDIA H100", 90, 132), 227 * 1024),
    "sm_100": (cards.present("NVIDIA B200", 100, 148), 227 * 1024),
    "sm_120": (cards.present("NVIDIA GeForce RTX 5090", 120, 170), 99 * 1024),
}
# A few registers that spill around a loop cost little. A block that is too large spills kilobytes.
MOST_SPILLED_BYTES = 512


def with_gradients(function, floats, *integers):
    def program(floats, integers):
        result, pullback = jax.vjp(lambda *floats: function(*floats, *integers), *floats)
        return result, pullback(result)

    return program, floats, integers


def types(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def experts(tokens, features, hidden, count, k, dtype="bfloat16", trains=True):
    def layer(x, gate, up, down, weights, indices):
        arrays = x, weights, indices, gate, up, down
        return jaxfused.mixture_of_experts(*arrays, implementation="triton")

    up, down = (count, features, hidden), (count, hidden, features)
    floats = types(dtype, (tokens, features), up, up, down) + types("float32", (tokens, k))
    indices = types("int32", (tokens, k))
    return with_gradients(layer, floats, *indices) if trains else (layer, *floats, *indices)


def ragged_dot(rows, inner, outer, groups, dtype="bfloat16"):
    product = functools.partial(jaxfused.ragged_dot, implementation="triton")
    factors = types(dtype, (rows, inner), (groups, inner, outer))
    return with_gradients(product, factors, *types("int32", (groups,)))


def head(op, tokens, features, classes, dtype="bfloat16", tied=False):
    loss = functools.partial(op, transpose_kernel=tied, implementation="triton")
    kernel = (classes, features) if tied else (features, classes)
    floats = types(dtype, (tokens, features), kernel)
    return with_gradients(loss, floats, *types("int32", (tokens,)))


# Each is a function and its arguments' types. These are compiled for every card.
HEADLINE_PROGRAMS = {
    "qwen3_30b_experts": experts(8192, 2048, 768, count=128, k=8),
    "qwen3_head": head(jaxfused.linear_cross_entropy, 16_384, 1024, 151_936, tied=True),
}
# These are compiled for one card each, and for all of them under `--exhaustive`.
OTHER_PROGRAMS = {
    "mixtral_ragged_dot": ragged_dot(16_384, 4096, 14_336, groups=8),
    "olmoe_experts_float32": experts(4096, 2048, 1024, count=64, k=8, dtype="float32"),
    "gpt_oss_experts": experts(4096, 2880, 2880, count=32, k=4),
    "llama3_log_probs": head(jaxfused.linear_log_probs, 8192, 4096, 128_256),
    "qwen3_distillation": with_gradients(
        functools.partial(jaxfused.linear_distillation_loss, implementation="triton"),
        types("bfloat16", (8192, 1024), (1024, 151_936), (8192, 2048), (2048, 151_936)),
    ),
    "qwen3_30b_decoding": experts(8, 2048, 768, count=128, k=8, trains=False),
    "gpt2_head_float32": head(jaxfused.linear_cross_entropy, 8192, 768, 50_257, "float32", True),
}


@dataclasses.dataclass(frozen=True)
class Compiled:
    name: str
    shared_bytes: int
    spilled_bytes: int
    ir: str  # Triton's IR, after it has pipelined the loops.


def compiled_products(program, card):
    """Compile the kernels of a program, and return those that multiply matrices."""
    function, *arguments = program
    compile_kernel, make_ir = jax_triton.triton_lib.compile_ttir_inplace, CUDABackend.make_ttgir
    results, texts = [], []

    def recording_results(*arguments):
        results.append(compile_kernel(*arguments))
        return results[-1]

    def recording_texts(*arguments):
        module = make_ir(*arguments)
        texts.append(str(module))  # Later passes overwrite the module.
        return module

    jax.clear_caches()  # The card is no part of the keys of JAX's caches.
    backend._jit.cache_clear()
    with (
        mock.patch.object(jax_triton.triton_lib, "compile_ttir_inplace", recording_results),
        mock.patch.object(CUDABackend, "make_ttgir", staticmethod(recording_texts)),
        mock.patch.object(compat, "target_card", lambda ctx: card),
        abstract_h100(),
    ):
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    jax.clear_caches()
    return [
        Compiled(r.name, r.shared_mem_bytes, spilled_bytes(r.binary, card), text)
        for r, text in zip(results, texts, strict=True)
        if PRODUCT.search(text)
    ]


def spilled_bytes(ptx, card):
    target = re.search(r"\.target (sm_\w+)", ptx)[1]
    assert target.removesuffix("a") == f"sm_{card.capability}"
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(card.capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return max(map(int, re.findall(r"(\d+) bytes spill stores", report.stderr)))


# The names of a product in Triton's IR for Ampere, for Hopper and for Blackwell.
PRODUCT = re.compile(r"tt\.dot |ttng\.warp_group_dot |ttng\.tc_gen5_mma ")


def product_loops(ir):
    """Return the text of each innermost loop that holds a product."""
    loops = []
    for start in re.finditer(r"(?m)^( *)(?:%.* = )?scf\.for .*\n", ir):
        rest = ir[start.end() :]
        body = rest[: re.search(rf"(?m)^{start[1]}}}", rest).start()]
        if PRODUCT.search(body) and not product_loops(body):
            loops.append(body)
    return loops


def faults(kernel, most_shared_bytes):
    if kernel.shared_bytes > most_shared_bytes:
        yield f"needs {kernel.shared_bytes} bytes of shared memory, of {most_shared_bytes}"
    if kernel.spilled_bytes > MOST_SPILLED_BYTES:
        yield f"spills {kernel.spilled_bytes} bytes"
    # A pipelined load is an asynchronous copy. One that is still `tt.load` stalls every step.
    for loop in product_loops(kernel.ir):
        for block in re.findall(r"tt\.load .*tensor<(\d+x\d+)x!tt\.ptr", loop):
            yield f"loads a {block} factor outside the pipeline"


def assert_sound(program, target):
    card, most_shared_bytes = CARDS[target]
    kernels = compiled_products(program, card)
    assert any(product_loops(kernel.ir) for kernel in kernels), "no product's loop was found"
    found = [f"{k.name} {fault}" for k in kernels for fault in faults(k, most_shared_bytes)]
    assert not found, "\n".join(found)


@pytest.mark.all_cases
@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("name", HEADLINE_PROGRAMS)
def test_the_headline_ops_suit_every_card(name, target):
    assert_sound(HEADLINE_PROGRAMS[name], target)


@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("name", OTHER_PROGRAMS)
def test_other_shapes_and_dtypes_suit_the_cards(name, target):
    assert_sound(OTHER_PROGRAMS[name], target)
