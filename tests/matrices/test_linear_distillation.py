"""`linear_distillation_loss` against float64. The shared tests cover transformations and meshes."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxfused
from jaxfused import linear_distillation_loss
from tests.matrices import distillation_oracle
from tests.matrices.calls import matrix
from tests.matrices.test_properties import Draw, each_seed
from tests.ops.harness import FLOATS, check, coin_flips, run
from tests.support import (
    TRITON_BACKENDS,
    abstract_h100,
    assert_close,
    needs_hopper,
    needs_jax_for_clusters,
    normal,
)

each_beta = pytest.mark.parametrize("beta", [0, 1, 0.3])
TOKENS, CLASSES = (5, 13), 300
BIASES = dict(bias=normal(CLASSES), teacher_bias=normal(CLASSES, seed=1))
OPTIONS = {
    "plain": {},
    "reverse": dict(beta=1, reduction="sum", teacher_bias=normal(CLASSES)),
    "none": dict(beta=0.5, reduction="none", weights=normal(TOKENS)),
    "mask": dict(weights=coin_flips(TOKENS[1:]), temperature=2.0, softcap=2.0),
    "all": dict(beta=0.8, temperature=0.7, softcap=3.0, teacher_softcap=5.0, **BIASES),
}


def models(tokens=(37,), features=24, teacher_features=40, classes=300, dtype="float32"):
    return dict(
        x=normal((*tokens, features), dtype, std=2),
        kernel=matrix(features, classes, dtype=dtype),
        teacher_x=normal((*tokens, teacher_features), dtype, seed=2, std=2),
        teacher_kernel=matrix(teacher_features, classes, dtype=dtype, seed=3),
    )


def twins(**sizes):
    student = models(**sizes)
    return student | dict(teacher_x=student["x"], teacher_kernel=student["kernel"])


def tied(arguments, *names):
    flags = {f"transpose_{name}": True for name in names}
    return arguments | {name: arguments[name].T.copy() for name in names} | flags


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", OPTIONS)
def test_the_loss(options, dtype, implementation):
    check(
        linear_distillation_loss, implementation, **models(TOKENS, dtype=dtype), **OPTIONS[options]
    )


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("shape", "name"),
    [
        (((), 1, 2, 1), "kernel"),
        (((130,), 72, 13, 1001), "kernel"),
        (((3,), 133, 8, 264), "teacher_kernel"),
        (((0, 2), 8, 4, 5), "teacher_kernel"),
    ],
    ids=str,
)
def test_shapes_with_a_tied_kernel(shape, name, implementation):
    implementation = None if 0 in shape[0] else implementation
    check(linear_distillation_loss, implementation, **tied(models(*shape, "bfloat16"), name))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("options", [{}, dict(beta=0.5, reduction="none")], ids=str)
def test_several_chunks_and_a_float32_master_kernel(options, implementation):
    arguments = models((53,), 8, 64, 41, "bfloat16") | dict(kernel=matrix(8, 41), bias=normal(41))
    _, gradients = check(
        linear_distillation_loss, implementation, through=lambda fn: fn, **arguments, **options
    )
    assert (gradients["kernel"] != gradients["kernel"].astype("bfloat16")).mean() > 0.9


@each_seed
def test_random_shapes_and_options(seed, kernel):
    draw = Draw(seed)
    tokens, classes = (draw.size(5), draw.size(60)), draw.size(2000)
    arguments = models(tokens, draw.size(150), draw.size(150), classes, draw.dtype)
    arguments |= draw.some(bias=normal(classes), teacher_softcap=5.0, temperature=1.5)
    arguments |= draw.some(weights=coin_flips(tokens), reduction="none")
    check(linear_distillation_loss, kernel, **arguments, beta=[0, 1, 0.6][seed // 2])


def assert_twins_give_0(implementation, **arguments):
    [loss], gradients = run(linear_distillation_loss, implementation, [1.0], **arguments)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


@each_beta
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_equal_models_give_exactly_0(dtype, beta, implementation):
    assert_twins_give_0(implementation, **twins(dtype=dtype), beta=beta, temperature=0.7)


@each_beta
def test_nearly_equal_models_with_large_logits(beta, implementation):
    """Logits near 100 that were rounded to 16 bits would differ by far more than these do."""
    bias = 100 + normal(300)
    biases = dict(bias=bias, teacher_bias=bias + normal(300, seed=1, std=0.03))
    arguments = twins(dtype="bfloat16") | biases | dict(beta=beta, reduction="none")
    [losses], _ = run(linear_distillation_loss, implementation, [np.ones(37)], **arguments)
    [expected], _ = distillation_oracle.linear_distillation_loss(**arguments)
    np.testing.assert_allclose(losses, expected.value, rtol=0.05)


@each_beta
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_models_that_differ_by_200_and_hide_classes(dtype, beta, implementation):
    arguments, bias, teacher_bias = models(dtype=dtype), normal(300), normal(300, seed=1)
    bias[3], teacher_bias[5] = 200, 200
    bias[100:280] = teacher_bias[100:280] = -np.inf
    arguments["kernel"][:, 100:280] = arguments["teacher_kernel"][:, 100:280] = np.nan
    (bias if beta == 1 else teacher_bias)[10:20] = -np.inf
    arguments |= dict(bias=bias, teacher_bias=teacher_bias, beta=beta)
    [loss], gradients = check(linear_distillation_loss, implementation, **arguments)
    assert np.isfinite(loss)
    assert not gradients["kernel"][:, 100:280].any()


def test_a_class_that_the_student_alone_hides_under_a_cap(implementation):
    bias = np.where(np.arange(300) == 7, -np.inf, 0).astype(np.float32)
    arguments = models(dtype="bfloat16") | dict(bias=bias, softcap=3.0)
    [loss], gradients = run(linear_distillation_loss, implementation, [1.0], **arguments)
    assert loss == np.inf
    assert gradients["bias"][7] == 0


@each_beta
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_token_of_weight_0_may_hold_anything(dtype, beta, implementation):
    arguments, weights = models(dtype="bfloat16"), (np.arange(37) > 3).astype(dtype)
    clean = arguments | dict(weights=weights != 0, beta=beta)
    [expected], _ = distillation_oracle.linear_distillation_loss(**clean)
    arguments["x"][0], arguments["teacher_x"][1], arguments["x"][2] = np.nan, np.nan, np.inf
    arguments["teacher_x"][3] *= 1e9
    [loss], gradients = run(
        linear_distillation_loss, implementation, [1.0], **arguments, weights=weights, beta=beta
    )
    assert_close(loss, expected.value, size=expected.size)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    assert not gradients["x"][:4].any()


@each_beta
def test_a_nan_in_a_token_that_counts_shows(beta, implementation):
    arguments = models((3,), dtype="bfloat16") | dict(beta=beta, reduction="none")
    arguments["x"][0, 0] = arguments["teacher_x"][1, 0] = np.nan
    [losses], gradients = run(linear_distillation_loss, implementation, [np.ones(3)], **arguments)
    assert np.isnan(losses).tolist() == [True, True, False]
    assert np.isnan(gradients["x"]).all(1).tolist() == [True, True, False]


@pytest.mark.gpu
@needs_hopper
@needs_jax_for_clusters
@pytest.mark.parametrize("options", [{}, dict(beta=0.5, softcap=9.0, teacher_bias=normal(3001))])
def test_on_hopper(options):
    arguments = tied(models((333,), 136, 72, 3001, "bfloat16"), "teacher_kernel")
    check(linear_distillation_loss, "mosaic_gpu", **arguments, **options)
    sizes = dict(tokens=(333,), features=136, classes=3001, dtype="bfloat16")
    assert_twins_give_0("mosaic_gpu", **twins(**sizes), beta=options.get("beta", 0))


QWEN3 = [
    jax.ShapeDtypeStruct(shape, "bfloat16")
    for shape in ((8192, 1024), (1024, 151_936), (8192, 2048), (2048, 151_936))
]


@pytest.mark.parametrize(("argnums", "products"), [((0, 1), 4), ((0, 1, 2, 3), 6)])
def test_products_of_a_chunk_and_no_array_of_all_logits(argnums, products):
    loss = functools.partial(linear_distillation_loss, implementation="xla")
    # With these features, each product has shapes of its own.
    teacher = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((8192, 1536), (1536, 151_936)))
    with abstract_h100():
        traced = jax.jit(jax.value_and_grad(loss, argnums)).trace(*QWEN3[:2], *teacher)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "8192x151936" not in text
    kinds = set(re.findall(r"dot_general.*: (\(.*)", text))
    assert len(kinds) == products


@pytest.mark.parametrize(
    "backend", [*TRITON_BACKENDS, pytest.param("mosaic_gpu", marks=needs_jax_for_clusters)]
)
@pytest.mark.parametrize(("beta", "steps"), [(0, 3), (0.5, 4)])
def test_every_step_of_a_real_head_lowers(backend, beta, steps):
    loss = functools.partial(linear_distillation_loss, beta=beta, implementation=backend)
    with abstract_h100():
        records = set(jaxfused.explain(jax.grad(loss, (0, 1)), *QWEN3))
    assert len(records) == steps
    assert {record.implementation for record in records if len(record.shape) == 2} == {backend}
    assert "xla" not in {record.implementation for record in records}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            dict(teacher_kernel=normal((40, 301))),
            "kernel has 300 classes, but teacher_kernel has 301",
        ),
        (dict(teacher_kernel=normal((300, 40))), "Pass transpose_teacher_kernel=True"),
        (
            dict(teacher_x=normal((36, 40))),
            r"teacher_x has shape \(36, 40\), but x has shape \(37,",
        ),
        (dict(teacher_bias=normal(3)), r"teacher_bias has shape \(3,\)"),
        (dict(teacher_softcap=0), "teacher_softcap is 0.0"),
        (dict(beta=-0.1), "beta is -0.1"),
        (dict(reduction="batchmean"), "reduction is 'batchmean'"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        linear_distillation_loss(**models() | arguments)
