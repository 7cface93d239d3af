"""Kernels around a matrix product, and those that move the rows between such products."""
