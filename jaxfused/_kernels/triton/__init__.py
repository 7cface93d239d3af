"""The kernels as Triton source, called through jax-triton. It needs nothing from Pallas."""
