from functools import partial

import pytest


@pytest.fixture
def train(train, monkeypatch):
    # These runs spend their time compiling.
    monkeypatch.setenv(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    )
    return partial(train, backend="maxtext")
