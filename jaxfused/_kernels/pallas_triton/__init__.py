"""The kernels as Pallas calls: lowered to Triton, or run by the Pallas interpreter."""
