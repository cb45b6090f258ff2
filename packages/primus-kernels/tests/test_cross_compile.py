import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.nightly, pytest.mark.parametrize("arch", ["sm_90", "sm_100", "gfx942", "gfx950"])]
# The loss takes the vendor's matrix product on the other chips, and the other ops their portable kernels.
HOPPER_ONLY = [
    "_locate_heads", "_magnitudes", "_spans", "_store_part", "_sum_copies", "attention_statistics",
    "attention_sum_copies", "describe_rows", "exponentiate_logits", "finish_rows", "pick_logits",
    "recurrence_gate_gradients", "recurrence_gates", "round_rows", "sum_by_slot", "transpose_rows",
]  # fmt: skip


def compile_and_check_fit(arch, *files):
    # In a process of its own, because this one's kernels may be defined for the interpreter.
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), arch, *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["kernels"]
    for kernel in report["kernels"]:
        assert kernel["bytes"] > 0, kernel
        assert kernel["shared"] <= report["shared_limit"], kernel
        assert kernel["threads"] <= 1024, kernel
    return report


def test_every_kernel_compiles_once_and_fits_the_chip(arch):
    report = compile_and_check_fit(arch)
    unused = ["_store_part", "exponentiate_logits"] if arch == "sm_90" else HOPPER_ONLY
    assert report["never_reached"] == unused, "no example in calls/ launches these"
    assert report["recompiled"] == [], "a new sequence length compiled these again"
    assert bool(report["assembled"]) == (arch == "sm_90")
    for kernel in report["assembled"]:
        # ptxas says this when it makes each WGMMA wait for the one before, or ignores `setmaxnreg`.
        assert "registers" in kernel["report"], kernel
        assert "Performance Loss" not in kernel["report"], kernel


def test_the_loss_compiles_without_the_hopper_kernels(arch, monkeypatch):
    monkeypatch.setenv("PRIMUS_HOPPER_KERNELS", "0")
    report = compile_and_check_fit(arch, Path(__file__).with_name("calls") / "cross_entropy.py")
    assert ("exponentiate_logits" in report["never_reached"]) == (arch != "sm_90")
    assert not report["assembled"]


def test_the_largest_documented_sizes_fit_the_chip(arch):
    compile_and_check_fit(arch, Path(__file__).with_name("largest.py"))
