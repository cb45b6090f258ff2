"""Set-up that must precede every package's tests."""

import os
from pathlib import Path

import pytest

# Triton reads this when it is first imported, which any package's tests may cause. With it the kernels' tests
# run on a CPU; `impl="auto"` still picks the reference there, so training runs are not affected.
if not any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "dxg")):
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness.commands", "harness.fixtures"]
