"""The expert layer, and the parts to build one from.

`mixture_of_experts` gets from its call to its arithmetic through these files, in order:

1. `layer.py` checks the arguments, with `layout.py` for the matrices and `gating.py` for the
   activation. A gating that no kernel can run leaves for `unfused.py` here.
2. `ops.py` runs the forward or the backward pass on one device.
3. `passes.py` lists the steps of each pass, over the rows that `lineup.py` makes.
4. `steps.py` says in jnp what each step computes. `apply` picks a back end for each step.
5. `kernels/` computes the same on a GPU. For a product, `kernels/products.py` has only its factors
   and its epilogue. The loop that multiplies is in `_kernels/matrices/pointers.py` for Triton, and
   in `_kernels/mosaic_gpu/products/` for Hopper.

On several devices, `meshes.py` decides how the arrays are split. Where that splits the experts,
`split.py` moves the tokens or the matrices, and `rounds.py` runs the passes on a device's share.

`ragged_dot.py` and `pairs.py` make public functions of some of those steps.

All these files use the same words:

| Word | Meaning |
|---|---|
| slot | One of a token's `k` choices of an expert |
| pair | A token together with the expert in one of its slots |
| row | A pair in its place after the sort by expert |
| group | The rows of one expert |
| padding | A pair whose expert is out of range, or on another device |
| factor | Either operand of a matrix product |
| pre-activations | `x @ gate` and `x @ up`, with their biases |
| middle | `activation(gate) * up`, the input of `down`. As an operand it is called `hidden` |
| slope | An elementwise derivative |
"""
