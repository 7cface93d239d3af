"""A back end that has kernels for only some of a matrix op's steps."""

import dataclasses

import jax
import pytest

import jaxfused
from jaxfused._dispatch.apply import apply
from jaxfused._dispatch.backends import BACKENDS, Backend
from jaxfused._dispatch.matrix_op import MatrixOp, Step
from jaxfused._kernels.call import Declaration
from tests.dispatch.programs import abstract_device
from tests.support import DEFAULT, abstract_h100

X = jax.ShapeDtypeStruct((8, 16), "float32")


def launching_nothing(call, operands, launch):
    return {"y": operands["x"]}


@dataclasses.dataclass(frozen=True)
class Sort(Step):
    kernels = Declaration(launching_nothing)

    def reference(self, x):
        return {"y": x}


@dataclasses.dataclass(frozen=True)
class Multiply(Sort):
    kernels = Declaration(launching_nothing, hopper=object())


@dataclasses.dataclass(frozen=True)
class Layer(MatrixOp):
    parts: tuple[type[Step], ...]

    name = "layer"
    layout = property(lambda self: {"x": "... features", "y": "... features"})

    def steps(self, apply, x):
        for part in self.parts:
            x = apply(part(self.name), x=x)["y"]
        return {"y": x}


def explained(implementation, *parts):
    return jaxfused.explain(lambda x: apply(Layer(1, parts), implementation, x=x), X)


@pytest.fixture
def mosaic_gpu(monkeypatch):
    """Replace Mosaic GPU's kernels by the interpreter, with the objections that a test gives."""

    def replace(declines=None, discourages=None):
        covers = BACKENDS["mosaic_gpu"].covers
        backend = Backend(
            "interpret",
            "",
            covers=covers,
            declines=lambda call: declines if covers(call.kernels) else "it has no such kernel",
            discourages=lambda call: discourages,
        )
        monkeypatch.setitem(BACKENDS, "mosaic_gpu", backend)

    return replace


def test_steps_that_a_named_back_end_lacks_get_the_default(mosaic_gpu):
    mosaic_gpu(discourages="it is slower")
    with abstract_h100():
        records = explained("mosaic_gpu", Sort, Multiply, Sort)
    assert [record.implementation for record in records] == [DEFAULT, "mosaic_gpu", DEFAULT]


def test_a_step_that_a_named_back_end_declines_is_an_error(mosaic_gpu):
    mosaic_gpu(declines="the rows are odd")
    with abstract_h100(), pytest.raises(ValueError, match=r"'mosaic_gpu'.*the rows are odd"):
        explained("mosaic_gpu", Sort, Multiply)


def test_a_named_back_end_that_would_run_no_step_is_an_error():
    with abstract_h100(), pytest.raises(ValueError, match=r"'mosaic_gpu'.*no kernel for any step"):
        explained("mosaic_gpu", Sort, Sort)


@pytest.mark.parametrize("objection", ["declines", "discourages"])
def test_explain_says_why_a_product_on_hopper_passes_over_mosaic_gpu(mosaic_gpu, objection):
    mosaic_gpu(**{objection: "the rows are odd"})
    with abstract_h100():
        sort, product = explained(None, Sort, Multiply)
    assert (product.implementation, product.reason) == (DEFAULT, "not mosaic_gpu: the rows are odd")
    assert sort.reason.startswith("the fastest")
    with abstract_device("NVIDIA A100-SXM4-80GB", "cuda"):
        [product] = explained(None, Multiply)
    assert product.reason.startswith("the fastest")
