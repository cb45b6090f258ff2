"""Runs the command lines that action.yml passes in the environment."""

import os
import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "src"))

from primus_ci import main

FLAGS = {
    "select-tests": ["--summary", "--github-output"],
    "junit": ["--summary", "--annotations"],
    "log-dir": ["--github-output"],
}


def run(text: str) -> int:
    try:
        lines = [line.strip() for line in text.splitlines()]
        commands = [shlex.split(line) for line in lines if line and not line.startswith("#")]
        if not commands:
            raise ValueError("it is empty")
    except ValueError as error:
        print(f"primus-ci: error: cannot read the input `commands`: {error}", file=sys.stderr)
        return 2
    return max([main([name, *FLAGS.get(name, ["--summary"]), *rest]) for name, *rest in commands])


if __name__ == "__main__":
    sys.exit(run(os.environ.get("PRIMUS_CI_COMMANDS", "")))
