"""Hides the modules named on the command line, checks every op, and prints what an H100 gets."""

import json
import sys


def main():
    import jax

    import jaxfused
    from tests.dispatch.ops import OPS
    from tests.dispatch.programs import assert_same, expected, fused_program
    from tests.support import abstract_h100

    choices = []
    for op in OPS:
        assert_same(jax.jit(fused_program(op, None))(*op.inputs()), expected(op, op.inputs()))
        with abstract_h100():
            records = jaxfused.explain(fused_program(op, None), *op.inputs())
        choices += [(record.op, record.implementation, record.reason) for record in records]
    print(json.dumps(choices))


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    main()
