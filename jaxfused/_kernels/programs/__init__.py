"""The kernels, one file an op. They are written against `tiles`, and know no back end."""
