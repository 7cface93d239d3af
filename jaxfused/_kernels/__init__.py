"""The kernels, and the back ends that compile them."""
