"""The cases of `python -m jaxfused`: each op, the same in plain JAX, and inputs for both."""
