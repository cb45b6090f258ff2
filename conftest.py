import pytest

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness.commands", "harness.fixtures"]
