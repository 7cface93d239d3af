"""`distillation_loss`: its options and hard values. The shared tests cover the transformations."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused import distillation_loss
from tests.dispatch.meshes import EXPLICIT, cpu_mesh, each_mesh_type
from tests.ops.harness import check, run
from tests.support import (
    ON_GPU,
    abstract_h100,
    assert_close,
    needs_hopper,
    needs_jax_for_clusters,
    normal,
)

each_beta = pytest.mark.parametrize("beta", [0, 1, 0.5, 0.9])
each_row = pytest.mark.parametrize(
    ("width", "dtype"), [(45, "float32"), (3000, "float16"), (20_011, "bfloat16")]
)


def hard_rows(width, dtype):
    """A pair of rows for each trap. The comments count them."""
    logits, teacher = (normal((10, width), dtype, seed, std=3) for seed in (0, 1))
    teacher[0] = logits[0]  # 0: equal.
    logits[1, 2:-1] = teacher[1, 2:-1] = -np.inf  # 1: most classes are ruled out in both.
    teacher[2, 1 : width // 2] = -np.inf  # 2: some in the teacher alone.
    logits[3, -1] += 200  # 3: each is sure of another class.
    teacher[3, 0] += 200
    logits[4] += 200  # 4: a common offset.
    logits[5, 5:] = teacher[5, 5:] = -60_000  # 5: a finite mask.
    logits[6, 3] = np.nan  # 6 to 9: one model has no distribution.
    teacher[7, -1] = np.nan
    logits[8] = -np.inf
    teacher[9, 0] = np.inf
    return dict(logits=logits, teacher_logits=teacher)


def check_hard_rows(implementation, width, dtype, beta, through=None):
    arguments = hard_rows(width, dtype) | dict(beta=beta, temperature=0.8)
    sound = {name: arguments[name][:6] for name in ("logits", "teacher_logits")}
    if beta == 1:  # The loss of row 2 is infinite, and has no gradient.
        sound = {name: np.delete(rows, 2, axis=0) for name, rows in sound.items()}
    check(distillation_loss, implementation, through=through, **arguments | sound)

    [loss], gradients = run(
        distillation_loss, implementation, [np.ones(10)], through=through, **arguments
    )
    assert loss[0] == 0
    # Beside a GPU the tests leave XLA's optimisations on, which may round the interpreter's two
    # models differently.
    allowed = 1e-7 if ON_GPU and implementation == "interpret" else 0
    assert all(abs(gradient[0]).max() <= allowed for gradient in gradients.values())
    assert np.isinf(loss).tolist() == [row == 2 and beta == 1 for row in range(10)]
    assert np.isnan(loss).tolist() == [False] * 6 + [True] * 4


@pytest.mark.ragged
@each_beta
@each_row
def test_hard_rows(width, dtype, beta, implementation):
    check_hard_rows(implementation, width, dtype, beta)


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
@each_beta
def test_hard_rows_split_over_devices(beta, implementation):
    def in_parts(fn):
        mesh, classes = cpu_mesh(EXPLICIT), P(None, "model")

        def split(**arrays):
            own = jax.shard_map(lambda a: fn(**a, axis_name="model"), out_specs=P())
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return own(jax.sharding.reshard(arrays, classes))

        return split

    with jax.set_mesh(cpu_mesh(EXPLICIT)):
        check_hard_rows(implementation, 48, "float32", beta, in_parts)


@pytest.mark.gpu
@needs_hopper
@needs_jax_for_clusters
@pytest.mark.parametrize(
    ("width", "dtype"), [(151_936, "bfloat16"), (50_257, "float16"), (32_000, "float32")]
)
def test_hard_rows_on_clusters(width, dtype):
    """Only the forward pass has a cluster kernel."""
    arguments = hard_rows(width, dtype)
    loss = functools.partial(distillation_loss, **arguments, beta=0.3)
    actual = loss(implementation="mosaic_gpu")
    assert actual[0] == 0
    assert_close(actual, loss(implementation="xla"), axis=(), size=1.0)


@each_beta
@each_row
def test_models_that_are_nearly_equal(width, dtype, beta, implementation):
    logits = normal((8, width), dtype, std=5)
    teacher = (
        logits
        + normal(logits.shape, seed=1) * np.float32(0.1) ** np.arange(1, 9, dtype="f")[:, None]
    )
    [loss], _ = check(
        distillation_loss, implementation, logits=logits, teacher_logits=teacher, beta=beta
    )
    assert (loss >= 0).all()
    assert loss[0] > 0
    assert loss[3:].max() < 2e-6


@each_beta
@pytest.mark.parametrize("width", [45, 20_000])
def test_equal_values_in_two_dtypes_give_exactly_0(width, beta, implementation):
    logits = normal((16, width), "bfloat16", std=3)
    arguments = dict(logits=logits, teacher_logits=logits.astype(np.float32), beta=beta)
    outputs, gradients = run(distillation_loss, implementation, [np.ones(16)], **arguments)
    assert not any(array.any() for array in (*outputs, *gradients.values()))


@each_beta
def test_a_large_offset_costs_no_digits(beta, implementation):
    logits, teacher = 2.0**20 + normal((3, 9000)), normal((3, 9000), seed=1) - 2.0**18
    check(distillation_loss, implementation, logits=logits, teacher_logits=teacher, beta=beta)


def test_the_two_ends_and_the_middle_by_hand(implementation):
    student, teacher = np.log(np.float32([[0.5, 0.5, 1e-30], [0.75, 0.25, 1e-30]]))
    losses = [
        distillation_loss(student, teacher, beta=beta, implementation=implementation)
        for beta in (0, 1, 0.2)
    ]
    from_teacher = 0.75 * np.log(0.75 / 0.55) + 0.25 * np.log(0.25 / 0.45)
    from_student = 0.5 * np.log(0.5 / 0.55) + 0.5 * np.log(0.5 / 0.45)
    forward, reverse = 0.75 * np.log(1.5) + 0.25 * np.log(0.5), 0.5 * np.log(4 / 3)
    assert_close(np.stack(losses), [forward, reverse, 0.2 * from_teacher + 0.8 * from_student])


def test_a_teacher_whose_gradient_is_not_asked_for_gets_none():
    def results_of_backward(argnums):
        step = jax.grad(lambda *both: distillation_loss(*both).sum(), argnums)
        text = str(jax.make_jaxpr(step)(normal((3, 5)), normal((3, 5))))
        return [line.count("f32[3,5]") for line in text.splitlines() if "= jaxfused[" in line][-1]

    assert (results_of_backward(0), results_of_backward((0, 1))) == (1, 2)


@each_mesh_type
def test_a_teacher_that_is_split_alone_is_not_gathered(axis_types):
    loss = jax.jit(functools.partial(distillation_loss, implementation="interpret"))
    logits, teacher = normal((4, 16)), normal((4, 16), seed=1)
    expected = loss(logits, teacher)
    with jax.set_mesh(cpu_mesh(axis_types)):
        arrays = jax.device_put([logits, teacher], [P(), P(None, "model")])
        compiled = loss.lower(*arrays).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*arrays), expected)


@needs_jax_for_clusters
@pytest.mark.parametrize(("beta", "on_clusters"), [(0, False), (0.5, True)])
def test_only_two_passes_take_clusters(beta, on_clusters):
    logits = jax.ShapeDtypeStruct((4096, 151_936), "bfloat16")
    with abstract_h100():
        [record] = jaxfused.explain(functools.partial(distillation_loss, beta=beta), logits, logits)
    assert record.implementation != "xla"
    assert (record.implementation == "mosaic_gpu") == on_clusters


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(teacher_logits=normal((4, 9))), "logits has 8 classes, but teacher_logits has 9"),
        (dict(teacher_logits=normal((4, 1))), "logits has 8 classes, but teacher_logits has 1"),
        (dict(teacher_logits=normal((3, 8))), r"teacher_logits has shape \(3, 8\).*\(4, 8\)"),
        (dict(teacher_logits=1.0), "teacher_logits has shape .*last axis of classes"),
        (dict(beta=1.5), "beta is 1.5. It must be at most 1"),
        (dict(temperature=0), "temperature is 0.0. It must be positive"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        distillation_loss(**dict(logits=normal((4, 8)), teacher_logits=normal((4, 8))) | arguments)
