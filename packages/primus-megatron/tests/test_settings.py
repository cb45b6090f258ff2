"""Megatron's own settings, against its real parser and checks."""

import enum
from pathlib import Path

import pytest
from megatron.core.transformer.enums import AttnBackend

from primus_core.config import keys
from primus_megatron.config import supported
from primus_megatron.config.aliases import ALIASES
from primus_megatron.config.attention import VARIABLES
from primus_megatron.config.schema import OWN_KEYS, make_parser, read_schema
from primus_megatron.train.arguments import command_line


@pytest.fixture
def plan(primus):
    return lambda overrides: primus(f"train --dry-run launch.device=cpu {overrides}", "megatron").json()


@pytest.fixture
def parsed(plan):
    return lambda overrides: make_parser().parse_args(command_line(make_parser(), plan(overrides)["native"]))


def test_values_reach_megatron_with_its_own_types(parsed):
    Path("exp.yaml").write_text("megatron:\n  attention_backend: fused\n  manual_gc: ${PROFILE:false}")
    args = parsed(
        "exp.yaml --iterations-to-skip null --high_priority_stream_groups '[tp]' --align_grad_reduce=false"
    )
    assert args.attention_backend is AttnBackend.fused
    assert (args.manual_gc, args.align_grad_reduce, args.high_priority_stream_groups) == (
        False,
        False,
        ["tp"],
    )


def test_every_switch_and_choice_in_the_schema_survives_the_parser():
    parser = make_parser()
    for key in read_schema():
        values = [True, False] if key.kind == "bool" else key.choices if key.kind == "text" else []
        for value in (
            []
            if key.refused or key.many or key.name in OWN_KEYS
            else [each for each in values if each != "None"]
        ):
            got = getattr(parser.parse_args(command_line(parser, {key.name: value})), key.name)
            got = got.name if isinstance(got, enum.Enum) else got
            assert (bool(got) if key.kind == "bool" else str(got)) == value, key.name


def test_our_tables_name_real_keys():
    defaults = vars(make_parser().parse_args([]))
    assert {alias.native for alias in ALIASES} <= set(defaults)


def test_native_names_are_the_neutral_keys(primus):
    Path("exp.yaml").write_text("megatron: {train_iters: 9, norm_epsilon: 1e-3, lr_decay_style: WSD}")
    shown = primus(
        "config show exp.yaml --json --train.steps 5 --untie-embeddings-and-output-weights false"
    ).json()
    assert (shown["train"]["steps"], shown["optimizer"]["schedule"]) == (5, "wsd")
    assert (shown["model"]["norm_eps"], shown["model"]["tie_embeddings"]) == (1e-3, True)
    assert "megatron" not in shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("micro_batchsize: 9", "exp.yaml:2: megatron.micro_batchsize: megatron has no such setting."),
        ("micro_batchsize: 9", "Did you mean micro_batch_size?"),
        ("moe_use_legacy_grouped_gemm: true", "has no such setting"),
        ("batch_size: 4", "no longer reads this key"),
        ("attention_backend: fast", "expected one of flash, fused, unfused, local, auto"),
        ("ddp_bucket_size: large", "expected a whole number"),
        ("num_workers: 4", "Primus reads the data itself"),
        ("save: somewhere", "Use `output`"),
        ("fp8: hybrid", "Transformer Engine"),
        ("normalization: LayerNorm", "needs the value 'RMSNorm'"),
        ("calculate_per_token_loss: false", "needs the value True"),
        ("no_rope_freq: 2*3", "describe the network"),
        ("linear_attention_freq: __import__('os').getpid()", "describe the network"),
        ("lr: 1\noptimizer: {lr: 2}", "given twice"),
    ],
)  # fmt: skip
def test_what_would_be_ignored_or_misread_is_refused(primus, text, message):
    Path("exp.yaml").write_text(f"megatron:\n  {text}")
    result = primus("config check exp.yaml")
    assert result.code == 2
    assert message in result.err


def test_the_adapter_lists_exactly_the_keys_that_core_has():
    whole = {name.removesuffix(".*") for name in supported.LISTED if name.endswith(".*")}
    known = {key for key in (*keys.fields(), *keys.sections()) if key.partition(".")[0] not in whole}
    assert known == supported.LISTED - {f"{name}.*" for name in whole}


def test_a_key_newer_than_the_adapter_is_refused_once_it_is_set(primus, monkeypatch):
    monkeypatch.setattr(supported, "LISTED", supported.LISTED - {"optimizer.beta2"})
    assert primus("config check", "megatron").code == 0
    Path("exp.yaml").write_text("optimizer:\n  beta2: 0.5")
    result = primus("config check exp.yaml")
    assert result.code == 2
    assert "exp.yaml:2: optimizer.beta2" in result.err
    assert "Upgrade primus-megatron" in result.err


def test_keys_without_effect_are_named(plan):
    notes = " ".join(plan("moe_permute_fusion=true apply_rope_fusion=true")["notes"])
    assert "have no effect: moe_permute_fusion, apply_rope_fusion" in notes


def test_the_plan_holds_no_secret(plan):
    assert "s3cret" not in str(plan("env.HF_TOKEN=s3cret env.PROXY=http://me:s3cret@localhost"))


@pytest.mark.e2e
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "wanted"),
    [("flash", "100"), ("fused", "010"), ("unfused", "001"), ("local", "000"), ("auto", "011")],
)
def test_attention_backend_passes_megatrons_check_on_an_image_that_bakes_flash_off(
    train, monkeypatch, backend, wanted
):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    run = train(f"attention_backend={backend} train.steps=1")
    assert "".join(run.events("run_started")[0]["plan"]["env"][name] for name in VARIABLES) == wanted
    assert ("NVTE_FLASH_ATTN=0 -> 1" in run.out) == (backend == "flash")


def test_auto_with_every_backend_off_is_refused(primus):
    assert "are all 0" in primus("config check " + " ".join(f"env.{name}=0" for name in VARIABLES)).err


@pytest.mark.e2e
def test_megatrons_own_validation_is_reported_as_a_mistake(train):
    run = train("distribute_saved_activations=true", code=2)
    assert run.err.startswith("error: Megatron refused these settings:")
    assert "Traceback" not in run.err
    assert run.column("status", "run_ended") == ["failed"]


@pytest.mark.e2e
def test_patches_can_be_left_out(train, primus, monkeypatch):
    tuned = train().column("loss")
    monkeypatch.setenv("PRIMUS_PATCHES", "none")
    run = train()
    assert run.column("loss") == pytest.approx(tuned, abs=1e-4)
    applied = {event["id"] for event in run.events("patch") if event["status"] == "applied"}
    listed = primus("patches small.yaml --json", "megatron").json()
    assert applied == {each["id"] for each in listed if each["applies"]}
    assert all(each["required"] for each in listed if each["applies"])


@pytest.mark.e2e
@pytest.mark.nightly
def test_a_cpu_run_ignores_how_torch_is_told_to_look_for_gpus(cli):
    cli("train backend=megatron launch.device=cpu train.steps=1", PYTORCH_NVML_BASED_CUDA_CHECK=1).ends()
