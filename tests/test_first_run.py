"""The README's first command, as a new user types it."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from harness.tiers import named, nightly

from primus_core import read_events


@pytest.mark.e2e
@pytest.mark.parametrize(
    "overrides",
    named({"brief": "train.steps=60 train.global_batch_size=2 eval.steps=1", "as-typed": nightly("")}),
)
def test_with_no_file_a_tiny_model_learns_on_a_terminal(workdir, overrides):
    screen, terminal = pty.openpty()
    command = [str(Path(sys.executable).with_name("primus-megatron")), "train", *overrides.split()]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "NO_COLOR": "1", "HF_HUB_OFFLINE": "1"}
    shown = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env) as process:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that its program has ended
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    text = shown.decode()
    assert process.returncode == 0, text
    (run,) = workdir.glob("runs/*")
    losses = [event["loss"] for event in read_events(run) if event["kind"] == "step"]
    assert losses[-1] < 0.6 * losses[0]
    assert "━" in text
    assert "ETA" in text
    assert "What to try next" in text
    assert "Training completed" in text.strip().splitlines()[-1]
