"""The language that kernels on matrices are written in."""
