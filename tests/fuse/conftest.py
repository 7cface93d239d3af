"""Settings for the tests of `fuse`."""

import pytest

from tests.support import ON_GPU


@pytest.fixture(autouse=True)
def _products_as_on_a_cpu(request):
    """By default a GPU rounds factors to TF32, and two equal programs may round differently."""
    if ON_GPU:
        request.getfixturevalue("exact_products")
