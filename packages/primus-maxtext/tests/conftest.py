from functools import partial

import pytest


@pytest.fixture
def train(train):
    return partial(train, backend="maxtext")
