"""The kernels of the ops in the folder above."""
