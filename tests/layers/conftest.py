"""Layers take no `implementation`, so their tests choose the kernels through the environment."""

import jax
import pytest

from tests.support import ON_GPU


@pytest.fixture(autouse=True)
def kernels_and_exact_products(monkeypatch):
    if ON_GPU:
        monkeypatch.delenv("JAXFUSED_IMPLEMENTATION", raising=False)
    else:
        monkeypatch.setenv("JAXFUSED_IMPLEMENTATION", "interpret")
    with jax.default_matmul_precision("highest"):
        yield
