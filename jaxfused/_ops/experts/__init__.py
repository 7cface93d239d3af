"""The expert layer, and the parts to build one from.

`mixture_of_experts` gets from its call to its arithmetic through these files, in order:

1. `layer.py` checks the arguments, with `layout.py` for the matrices and `gating.py` for the
   activation.
2. `passes.py` lists the steps of the forward and the backward pass.
3. `steps.py` says in jnp what each step computes.
4. `kernels/` computes the same on a GPU.

`ragged_dot.py` and `pairs.py` make public functions of some of those steps.
"""
