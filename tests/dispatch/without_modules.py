"""Hides the modules named on the command line, and prints what an H100 gets and the warnings."""

import json
import sys
import warnings


def main():
    import jax

    import jaxfused
    from tests.dispatch.ops import OPS, TYPICAL
    from tests.dispatch.programs import assert_same, expected, fused_program
    from tests.support import abstract_h100, stand_in_for_jax_triton

    if "jax_triton" not in sys.argv:
        stand_in_for_jax_triton()
    softmax = OPS[0]
    interpreted = jax.jit(fused_program(softmax, "interpret"))(*softmax.inputs())
    assert_same(interpreted, expected(softmax, softmax.inputs()))

    choices = []
    for op in (op for op in OPS if op.id in TYPICAL):
        with abstract_h100():
            records = jaxfused.explain(fused_program(op, None), *op.inputs())
        choices += [(record.op, record.implementation, record.reason) for record in records]
    return choices


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        choices = main()
    print(json.dumps([choices, [str(w.message) for w in caught if "jaxfused" in str(w.message)]]))
