"""The expert layer, and the parts to build one from.

`mixture_of_experts` gets from its call to its arithmetic through these files, in order:

1. `layer.py` checks the arguments, with `layout.py` for the matrices and `gating.py` for the
   activation.
2. `ops.py` runs the forward or the backward pass on one device.
3. `passes.py` lists the steps of each pass, over the rows that `lineup.py` makes.
4. `steps.py` says in jnp what each step computes.
5. `kernels/` computes the same on a GPU.

On several devices, `meshes.py` decides how the arrays are split. Where that splits the experts,
`split.py` moves the tokens or the matrices, and `rounds.py` runs the passes on a device's share.

`ragged_dot.py` and `pairs.py` make public functions of some of those steps.
"""
