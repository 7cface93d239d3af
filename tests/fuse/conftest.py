"""Settings for the tests of `fuse`."""

import pytest

from tests.support import ON_GPU


@pytest.fixture(autouse=True)
def _products_as_on_a_cpu(request):
    """A GPU would round other factors to TF32 in the two programs that a test compares."""
    if ON_GPU:
        request.getfixturevalue("exact_products")
