"""Settings for the tests of the ops on matrices."""

import pytest

from jaxfused._ops.loss_head import head


@pytest.fixture(autouse=True)
def _always_exact_products(exact_products):
    """Give every test in this folder the `exact_products` fixture."""


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 16 tokens, or twice the features, so that small inputs have several."""
    monkeypatch.setattr(head, "ON_A_GPU", head.Chunking(16, 0))
