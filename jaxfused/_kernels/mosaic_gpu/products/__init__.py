"""Matrix products on Hopper's own instructions. One main loop serves all of them.

A program stays on its multiprocessor and works through a list of blocks. One of its warpgroups
loads the factors, 64 inner positions at a step, into a ring of stages in shared memory. The other
two multiply, and run the epilogue. Two programs form a cluster, and load a factor that they share
only once.

| File | Its job |
|---|---|
| `plan.py` | Picks the size of the blocks, from shapes alone |
| `schedule.py` | Lists each program's blocks, from the traced sizes of the groups |
| `launch.py` | Starts the kernel and gives each warpgroup its role |
| `ring.py` | The stages and their barriers |
| `loading.py` | The warpgroup that loads |
| `copy_engine.py` | The copies that Hopper's copy engine makes |
| `consumer.py` | A warpgroup that multiplies |
| `multiplying.py` | Its loop on the tensor cores |
| `epilogue.py` | The `Block` that an epilogue sees |
| `reader.py` | Reads the arrays that an epilogue loads, which come through the ring too |
| `rows.py` | Writes a block's rows to global memory |
| `biases.py` | Brings a block's biases to the threads that hold their columns |
| `interleaving.py` | Separates interleaved columns, and merges them |

These files share some words, besides those that `matrices/product.py` explains:

| Word | Meaning |
|---|---|
| block | The part of the result that a program works on at a time, of 128 or 256 rows |
| slab | 64 rows of a block, which one instruction multiplies |
| fragment | 16 columns of a slab, in a warpgroup's registers |
| strip | The fragments of all the totals at the same columns, as an epilogue sees them |
| box | Rows of 64 elements in shared memory, which one copy fills or empties |
| stage | The boxes of both factors for one step, or 64 columns of what an epilogue loads |

Code here is written for one thread, as in CUDA, so a scalar may differ between threads. Loads and
products are PTX, because Pallas cannot gather into shared memory on Hopper, and starts the copy
engine only at rows that are multiples of 8, while a group may start at any row.
"""
