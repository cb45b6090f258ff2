pytest_plugins = ["harness.commands", "harness.fixtures"]
