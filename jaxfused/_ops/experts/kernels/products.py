"""The experts' products and their epilogues. `steps.py` says what each one computes."""

from jaxfused._kernels.call import Arrays, Call
from jaxfused._kernels.matrices.pointers import multiplying
from jaxfused._kernels.matrices.product import (
    Block,
    Columns,
    Multiply,
    OuterProduct,
    RowProduct,
    Term,
)
from jaxfused._ops.experts.layout import Layout


def _hidden(call: Call) -> RowProduct:
    layout: Layout = call.options["layout"]
    width = call.results["hidden"].shape[1]
    biases, saved_columns = layout.columns(width, "{}_bias"), layout.saved_columns(width)

    def epilogue(block: Block) -> None:
        for strip in block.strips():
            pre_activations = []
            for total, bias, saved in zip(strip.totals, biases, saved_columns, strict=True):
                values = total + strip.bias(bias) if block.has(bias.name) else total
                if block.has(saved.name):
                    strip.store({saved: values}, call.options["by_pair"])
                pre_activations.append(values)
            hidden, *_ = call.options["gating"].in_a_kernel(block.math, *pre_activations)
            strip.store({Columns("hidden"): hidden})

    return RowProduct(
        "hidden",
        (Term("x", layout.columns(width)),),
        width,
        epilogue,
        call.results,
        transposed=layout.transpose_up,
        slots=call.options["slots"],
        biases=biases,
    )


def _hidden_gradient(call: Call) -> RowProduct:
    layout: Layout = call.options["layout"]
    width = call.results["hidden"].shape[1]

    def epilogue(block: Block) -> None:
        weights = block.per_row("weights")
        for strip in block.strips():
            [unweighted] = strip.totals
            pre_activations = strip.load()
            hidden, *slopes = call.options["gating"].in_a_kernel(block.math, *pre_activations)
            # dy . (hidden @ down) is (dy @ down.T) . hidden, so no expert's result need be kept.
            block.add_per_row("dweights", strip.before(width, unweighted * hidden, 0))
            results = {Columns("hidden"): hidden * weights if call.options["weighs"] else hidden}
            for columns, slope in zip(layout.columns(width, "dpre_{}"), slopes, strict=True):
                results[columns] = unweighted * weights * slope
            strip.store(results)

    return RowProduct(
        "hidden_gradient",
        (Term("dy", (Columns("down"),)),),
        width,
        epilogue,
        {name: type_ for name, type_ in call.results.items() if name != "dweights"},
        transposed=not layout.transpose_down,
        slots=call.options["slots"],
        per_block=("dweights",),
        loads=layout.saved_columns(width),
        per_pair=("weights",),
        reorders=call.options["by_pair"],
        has_long_epilogue=True,
    )


def _run_hidden_gradient(call: Call, operands: Arrays, multiply: Multiply) -> Arrays:
    results = multiply(_hidden_gradient(call), operands).results
    return results | {"dweights": results["dweights"].sum(0)}


def _grouped_product(call: Call) -> RowProduct:
    bias = Columns("bias")

    def epilogue(block: Block) -> None:
        for strip in block.strips():
            [total] = strip.totals
            if block.has(bias.name):
                total += strip.bias(bias)
            strip.store({Columns("out"): total})

    terms = [Term("lhs", (Columns("rhs"),))]
    if "other_lhs" in call.operands:
        terms.append(Term("other_lhs", (Columns("other_rhs"),)))
    columns, transposed = call.results["out"].shape[1], call.options["transposed"]
    return RowProduct(
        "product", tuple(terms), columns, epilogue, call.results, transposed, biases=(bias,)
    )


def _grouped_outer(call: Call) -> OuterProduct:
    return OuterProduct(
        "outer",
        call.results["out"],
        transposed=call.options["transposed"],
        slots=call.options["slots"],
        has_other_right="other_right" in call.operands,
    )


HIDDEN = multiplying(_hidden)
HIDDEN_GRADIENT = multiplying(_hidden_gradient, _run_hidden_gradient)
GROUPED_PRODUCT = multiplying(_grouped_product)
GROUPED_OUTER = multiplying(_grouped_outer)
