"""The patch registry, on a small module of its own."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest

from primus_core.backend import ConfigError, Patch, PrimusError, Replace
from primus_core.patches.apply import AppliedPatches
from primus_core.patches.patch import decide, unselected

DOUBLE = Patch("double", "why", [Replace("engine:value", "engine:double")], ">=1,<2")
METHOD = Patch("method", "why", [Replace("engine:Child.value", "engine:double")], ">=1")
EVERYTHING = SimpleNamespace(unselected=frozenset())


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    module = ModuleType("engine")
    module.value = lambda: 1
    module.Child = type("Child", (type("Base", (), {"value": lambda self: 3}),), {})
    module.double = lambda original: lambda *args: 2 * original(*args)
    module.broken = lambda original: 1 / 0
    monkeypatch.setitem(sys.modules, "engine", module)
    return module


def test_patches_apply_and_report_their_use(engine):
    applied = AppliedPatches([DOUBLE, METHOD])
    assert applied.never_called() == ["double", "method"]
    assert engine.value() == 2
    assert applied.never_called() == ["method"]
    assert not hasattr(engine.value, "__wrapped__"), "the watcher should step aside after one call"
    assert engine.Child().value() == 6
    assert engine.Child.__base__().value() == 3


@pytest.mark.parametrize(
    "target", [Replace("engine:gone", "engine:double"), Replace("engine:Child", "engine:broken")]
)
def test_a_missing_target_or_a_failing_patch_stops_the_run(engine, target):
    with pytest.raises(PrimusError, match=f"the patch bad failed on {target.target}"):
        AppliedPatches([DOUBLE, Patch("bad", "why", [target], ">=1")])


def test_two_claims_on_one_target_are_refused():
    with pytest.raises(PrimusError, match="double and again both claim engine:value"):
        decide([DOUBLE, replace(DOUBLE, id="again")], EVERYTHING, "1.0")


def test_versions_and_conditions_skip_with_a_reason():
    conditional = replace(METHOD, skip=lambda request: "not today")
    decisions = decide([DOUBLE, conditional], EVERYTHING, "2.0rc1.post1")
    assert decisions == {
        "double": "written for engine versions >=1,<2, and this is 2.0rc1.post1",
        "method": "not today",
    }
    with pytest.raises(PrimusError, match="needs the patch double"):
        decide([replace(DOUBLE, required=True)], EVERYTHING, "2.0")


@pytest.mark.parametrize(
    ("value", "left_out"), [("all", []), ("none", ["double", "method"]), ("double", ["method"])]
)
def test_selection_by_variable(monkeypatch, value, left_out):
    monkeypatch.setenv("PRIMUS_PATCHES", value)
    assert sorted(unselected([DOUBLE, METHOD, replace(DOUBLE, id="vital", required=True)])) == left_out


def test_an_unknown_id_is_refused(monkeypatch):
    monkeypatch.setenv("PRIMUS_PATCHES", "double,methd")
    with pytest.raises(ConfigError, match="Did you mean method"):
        unselected([DOUBLE, METHOD])
