"""DPO, KTO and distillation on the real engines, against TRL."""

import random
import shlex
import shutil
from pathlib import Path

import pytest
from harness.chats import chat, write_chats, write_records, write_tokenizer
from harness.families import FAMILIES, GEMMA3, NEWER, QWEN2, VARIANTS, plain
from harness.fixtures import SMALL
from harness.oracle import assert_follows, first_model
from harness.sources import edit_json, save_noisy
from harness.tiers import named, nightly, on_gpu, slow
from harness.trl_oracle import replay

from primus_core import load_experiment

pytestmark = pytest.mark.e2e

TRAIN = (
    "train.steps=8 train.global_batch_size=4 optimizer.lr=1e-3 optimizer.min_lr=1e-4 optimizer.weight_decay=0"
)
TITAN, TWO, UNPACKED, GPU = "backend=titan", "launch.processes=2", "data.packing=false", "launch.device=gpu"
# The settings of each loss, and what TRL is to make of them.
LOSSES = {
    "sigmoid": ("train.task=dpo", {"loss": "sigmoid", "beta": 0.1}),
    "ipo": ("train.task=dpo dpo.loss=ipo dpo.beta=0.5", {"loss": "ipo", "beta": 0.5}),
    "simpo": ("train.task=dpo dpo.loss=simpo", {"loss": "simpo", "beta": 2, "gamma": 1}),
    "orpo": ("train.task=dpo dpo.loss=orpo dpo.beta=0.7", {"loss": "orpo", "beta": 0.7}),
    "kto": ("train.task=kto kto.desirable_weight=1.5", {"beta": 0.1, "desirable_weight": 1.5}),
    "distill": (
        "train.task=distill distill.teacher=teacher distill.temperature=2 distill.label_weight=0.25",
        {"temperature": 2, "label_weight": 0.25},
    ),
}
TEACHER = "model.hidden_size=48 model.num_layers=3 model.vocab_size=320 model.init_std=0.2 train.seed=7"


def write_model(folder, shape):
    first_model(load_experiment("small.yaml", shlex.split(shape)), Path(folder))


def prepared(loss, teacher=TEACHER):
    """Writes what the loss trains on, and returns its overrides."""
    draw = random.Random(0)

    def said():
        return " ".join(draw.choices(["the", "sum", "of", "one", "two", "and"], k=draw.randint(1, 4)))

    def record(number):
        prompt = chat(*(said() for _ in range(3 if number % 5 == 0 else 1)))["messages"]
        if loss == "kto":
            return {"prompt": prompt, "completion": said(), "label": number % 3 > 0}
        return {"prompt": prompt, "chosen": f"{said()} end", "rejected": f"is {said()}"}

    common = f"{write_chats()} {TRAIN} {LOSSES[loss][0]}"
    if loss == "distill":
        write_model("teacher", teacher)
        return common
    write_records("chats.jsonl", map(record, range(70)))
    return f"{common} data.seq_length=112"


def check_against_trl(run, loss):
    curve, metrics = replay(run, **LOSSES[loss][1])
    assert_follows(run, curve)
    assert abs(curve.loss[-1] - curve.loss[0]) > 5e-3, "the model must have moved"
    for name, values in metrics.items():
        # Before the first update, which answer leads is a matter of rounding.
        first = int(name == "accuracy")
        assert [*run.column(name), run.column(name, "eval")[-1]][first:] == pytest.approx(
            values[first:], abs=1e-4
        )


PIPELINE = "model.num_layers=4 parallel.pipeline=2 train.micro_batch_size=1"
LAYOUTS = {
    "tensor": f"{QWEN2} parallel.tensor=2",
    "context": "parallel.context=2",
    "pipeline": f"{QWEN2} {PIPELINE}",
    "zbv": f"{PIPELINE} parallel.virtual_stages=2 parallel.schedule=zbv",
    "experts": f"{plain('qwen3_moe')} parallel.expert=2",
    "overlap": f"{plain('qwen3_moe')} parallel.tensor=2 parallel.expert_tensor=2 parallel.overlap_tensor=true",
    "fsdp": f"{TWO} parallel.shard=weights train.recompute=full",
    "lora": "lora.rank=4 lora.tokens=[1,2] optimizer.lr=1e-2",
}
ENGINES = {"megatron": "", "titan": TITAN}
CASES = {
    "sigmoid": pytest.param("sigmoid", ""),
    "kto": slow("kto", ""),
    "distill": slow("distill", TITAN),
    **{loss: nightly(loss, "") for loss in ("ipo", "simpo", "orpo")},
    **{f"{loss}-unpacked": nightly(loss, UNPACKED) for loss in LOSSES},
    **{f"{loss}-two": nightly(loss, TWO) for loss in LOSSES},
    **{f"{loss}-two-unpacked": nightly(loss, f"{TITAN} {TWO} {UNPACKED}") for loss in LOSSES},
    **{
        f"{loss}-{layout}-{engine}": nightly(loss, f"{LAYOUTS[layout]} {ENGINES[engine]}")
        for loss, engine, layouts in (
            ("sigmoid", "megatron", "tensor context pipeline experts overlap fsdp lora"),
            ("sigmoid", "titan", "tensor zbv experts lora"),
            ("kto", "megatron", "zbv lora"),
            ("kto", "titan", "context pipeline"),
            ("distill", "megatron", "tensor pipeline fsdp lora"),
            ("distill", "titan", "tensor context zbv"),
        )
        for layout in layouts.split()
    },
    **{
        f"{loss}-gpu-{engine}": on_gpu(loss, f"{GPU} {ENGINES[engine]}")
        for loss, engine in (("sigmoid", "megatron"), ("kto", "titan"), ("distill", "megatron"))
    },
}


@pytest.mark.parametrize(("loss", "settings"), named(CASES))
def test_it_trains_as_trl_does(train, loss, settings):
    check_against_trl(train(f"{prepared(loss)} {settings}"), loss)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("teacher", "settings"),
    [
        (f"{plain('qwen3_5')} model.init_std=0.2", "parallel.tensor=2"),
        (f"{plain('deepseek_v3')} model.init_std=0.2", TITAN),
        (f"{GEMMA3} model.tie_embeddings=true", ""),
    ],
    ids=["qwen3_5", "deepseek_v3", "gemma3"],
)
def test_a_teacher_of_another_family_teaches_on_text(train, teacher, settings):
    write_model("teacher", teacher)
    check_against_trl(train(f"{TRAIN} {LOSSES['distill'][0]} distill.data=text {settings}"), "distill")


@pytest.mark.parametrize(
    "settings",
    [slow(""), nightly("parallel.tensor=2"), nightly(f"{TITAN} parallel.tensor=2"), on_gpu(GPU)],
)
def test_an_fp8_teacher_teaches_as_one_with_rounded_operands(train, settings):
    settings = f"{prepared('distill', f'{TEACHER} model.qkv_bias=true')} {settings}"
    run, whole = train(f"{settings} distill.teacher_precision=fp8"), train(f"{settings} train.steps=1")
    assert abs(run.column("loss")[0] - whole.column("loss")[0]) > 1e-3, "the rounding must show"
    check_against_trl(run, "distill")


@pytest.mark.nightly
@pytest.mark.parametrize("family", [FAMILIES["mamba2"], GEMMA3], ids=["mamba2", "gemma3"])
def test_other_dense_families_teach_in_fp8(train, family):
    write_model("teacher", family)
    settings = f"{TRAIN} {LOSSES['distill'][0]} distill.data=text train.steps=1"
    (rounded,), (whole,) = (
        train(f"{settings} distill.teacher_precision={each}").column("kl") for each in ("fp8", "null")
    )
    assert 0 < abs(rounded / whole - 1) < 0.05


@pytest.mark.nightly
def test_scores_under_another_teacher_precision_are_ranked_apart(train):
    settings = f"{prepared('distill')} eval.every=1 checkpoint.keep_best=1"
    train(f"{settings} train.steps=1", output="run")
    resumed = train(f"{settings} train.steps=2 distill.teacher_precision=fp8", output="run")
    assert "compared only with each other" in resumed.out


def test_a_teacher_with_experts_is_refused_in_fp8(train):
    settings = prepared("distill", plain("qwen3_moe") + " model.vocab_size=320")
    assert "has routed experts" in train(f"{settings} distill.teacher_precision=fp8", code=2).err
    train(f"{settings} --dry-run")


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_teachers_logits_are_capped_and_scaled_as_its_own(train, family):
    save_noisy("teacher", family)
    check_against_trl(train(f"{TRAIN} {LOSSES['distill'][0]} distill.data=text"), "distill")


@pytest.mark.nightly
@pytest.mark.parametrize("family", [*FAMILIES, *NEWER, *VARIANTS])
def test_the_reference_is_the_initial_model_of_each_family_and_shared_prompts_change_nothing(train, family):
    settings = f"{prepared('sigmoid')} train.steps=1 eval.steps=0 checkpoint.enabled=false"
    if family in FAMILIES:
        settings += f" {FAMILIES[family]}"
    else:
        kind, changes = VARIANTS.get(family, (family, {}))
        save_noisy("base", kind, **changes)
        Path("small.yaml").write_text("model: {from: base}\n" + SMALL.partition("}\n")[2])
    run = train(settings)
    assert run.column("chosen_reward") + run.column("rejected_reward") == pytest.approx([0, 0], abs=1e-5)
    # With any dropout each prompt runs twice, and this much drops nothing.
    apart = train(f"{settings} hidden_dropout=1e-12")
    assert run.column("grad_norm") == pytest.approx(apart.column("grad_norm"), rel=1e-4)


@pytest.mark.nightly
def test_the_reference_of_an_adapter_that_goes_on_has_that_adapter(train, primus):
    write_model("base", QWEN2)
    train(f"{write_chats()} model.from=base lora.rank=4 lora.tokens=[1,2] lora.train=norms", output="sft")
    assert primus("export sft --to adapter").code == 0
    settings = f"{prepared('sigmoid')} checkpoint.every=4"
    run = train(f"{settings} model.from=adapter")
    check_against_trl(run, "sigmoid")
    stage = train(f"{settings} model.from=sft", output="stage")
    losses = stage.column("loss")
    assert losses == pytest.approx(run.column("loss"), abs=1e-6)
    shutil.rmtree("stage/reference")
    shutil.rmtree(stage.column("path", "checkpoint")[-1])
    assert train(f"{settings} model.from=sft", output="stage").column("loss") == losses[4:]


RESUMED = {
    "sigmoid": slow("sigmoid", ""),
    "kto": nightly("kto", f"{TITAN} {TWO}"),
    "distill": nightly("distill", ""),
    "ipo": nightly("ipo", f"{TITAN} train.precision=bf16"),
    "simpo": nightly("simpo", "lora.rank=4"),
    "orpo": nightly("orpo", TITAN),
}


@pytest.mark.parametrize(("loss", "settings"), named(RESUMED))
def test_a_longer_run_resumes_exactly(train, loss, settings):
    write_model("base", "")
    settings = f"{prepared(loss)} {settings} model.from=base optimizer.decay_steps=8"
    whole = train(settings)
    train(f"{settings} train.steps=2", output="halves")
    resumed = train(settings, output="halves")
    for field in ("loss", "grad_norm"):
        assert resumed.column(field) == whole.column(field)[2:]
    assert resumed.column("loss", "eval")[-1] == whole.column("loss", "eval")[-1]


@pytest.mark.nightly
def test_the_reference_scores_each_row_once_and_needs_its_own_weights(train):
    write_model("base", "")
    settings = f"{prepared('sigmoid')} model.from=base train.steps=16"
    assert "the reference model scores" in train(settings, output="run").out
    assert "the reference model" not in train(f"{settings} train.steps=18 {TWO}", output="run").out
    refused = train(f"{settings} model.from=null checkpoint.from=run train.steps=20", code=2)
    assert "model.from base -> null" in refused.err
    train(f"{settings} dpo.loss=simpo train.steps=1", output="simpo")
    assert "set model.from to simpo" in train(f"{settings} checkpoint.from=simpo", code=2).err


@pytest.mark.nightly
def test_another_teacher_is_another_experiment(train):
    settings = prepared("distill")
    train(f"{settings} train.steps=1", output="run")
    write_model("teacher", f"{TEACHER} train.seed=8")
    assert "distill.teacher: teacher now has other content" in train(settings, output="run", code=2).err
    train(f"{settings} checkpoint.from=run train.steps=2")


@pytest.mark.parametrize(
    ("loss", "settings", "message"),
    [
        ("sigmoid", "dpo.gamma=1", "gamma applies only to `loss: simpo`"),
        ("sigmoid", "kto.beta=1", "kto.beta: this applies only with train.task kto"),
        ("sigmoid", "model.init=native", "Name them in model.from"),
        ("sigmoid", "train.task=distill", "needs distill.teacher"),
        ("sigmoid", "backend=maxtext", "not supported on MaxText"),
        ("distill", "model.vocab_size=400", "has 320 tokens, and the student 400"),
        ("distill", f"train.kernels=stock {UNPACKED}", "needs the fused loss"),
        ("distill", f"{TITAN} train.kernels=stock {UNPACKED}", "needs the fused loss"),
        ("distill", "distill.teacher=./tokenizer", "config.json"),
        ("distill", "model.num_kv_heads=4 parallel.tensor=4", "the teacher is split as the student is"),
    ],
    ids=lambda text: text[:24],
)
def test_what_cannot_work_is_refused(train, loss, settings, message):
    assert message in train(f"{prepared(loss)} {settings}", code=2).err


def test_a_teacher_with_other_tokens_is_refused(train):
    settings = prepared("distill")
    write_tokenizer("teacher", special=("<a>", "<b>"))
    train(f"{settings} --dry-run")
    write_tokenizer("teacher", special=())
    assert "another vocabulary" in train(settings, code=2).err
    edit_json("teacher/config.json", mlp_bias=True)
    assert "mlp_bias" in train(settings, code=2).err
    Path("teacher/config.json").rename("teacher/adapter_config.json")
    edit_json("teacher/adapter_config.json", base_model_name_or_path="base")
    assert "this is a LoRA adapter" in train(settings, code=2).err
