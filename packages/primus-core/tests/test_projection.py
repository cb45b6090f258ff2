"""`primus project memory`, `performance` and `search`, and the advice that `train` gives."""

import itertools
import json
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from primus_core import ConfigError, load_experiment
from primus_core.backends.registry import require_backend
from primus_core.hardware import GIB, hardware_for_card, load_hardware
from primus_core.launch import train as launch
from primus_core.launch.planning import make_plan
from primus_core.loading.assemble import load_preset
from primus_core.model.huggingface import to_config
from primus_core.plan import Machine
from primus_core.projection.advice import CAVEAT, fit_warning, out_of_memory_advice
from primus_core.projection.collectives import Group
from primus_core.projection.job import ProjectedJob
from primus_core.projection.memory import fits
from primus_core.projection.performance import project_step
from primus_core.projection.search import changed

ROOT = Path(__file__).parents[3]
LLAMA = "--model llama3.1_8B"
PARAMETERS = 8_030_261_248
H100 = Machine("gpu", "nvidia", "NVIDIA H100 80GB HBM3", 8, 80 * GIB)


@pytest.fixture
def project(primus):
    return lambda command, backend="megatron": primus(f"project {command} --json", backend).json()


def state(rank):
    return rank["weights_bytes"] + rank["gradients_bytes"] + rank["optimizer_bytes"]


@pytest.mark.parametrize(
    ("overrides", "each"),
    [
        ("parallel.shard=none", 18),
        ("", 6 + 12 / 8),
        ("parallel.shard_ranks=4", 6 + 12 / 4),
        ("parallel.context=2", 6 + 12 / 8),
        ("train.precision=fp32", 8 + 8 / 8),
    ],
)
def test_state_is_zeros_arithmetic(project, overrides, each):
    (rank,) = project(f"memory {LLAMA} --gpus 8 {overrides}")["ranks"]
    assert (rank["parameters"], state(rank)) == (PARAMETERS, PARAMETERS * each)


@pytest.mark.parametrize(("backend", "asked"), [("titan", ""), ("megatron", "parallel.shard=weights")])
def test_fsdp_splits_all_but_the_layers_at_work(project, backend, asked):
    (rank,) = project(f"memory {LLAMA} --gpus 16 {asked}", backend)["ranks"]
    assert PARAMETERS < state(rank) < PARAMETERS + 5 * GIB


def test_lora_on_a_preset_is_projected_without_weights(primus):
    whole, lora = (primus(f"project memory --model llama3.2_1B {more}") for more in ("", "--lora.rank 16"))
    assert (lora.code, lora.err) == (0, "")
    assert lora.out != whole.out


def test_quantized_weights_whole_parts_offloading_and_a_teacher_are_counted(project):
    def rank(settings):
        return project(f"memory {LLAMA} --gpus 1 train.micro_batch_size=1 train.recompute=full {settings}")[
            "ranks"
        ][0]

    table, norms = 128256 * 4096, 65 * 4096
    lora, linears = rank("lora.rank=16"), PARAMETERS - 2 * table - norms
    assert state(lora) - state(rank("lora.rank=16 lora.quantize=nf4")) == linears * (16 - 4.25) / 8
    assert state(rank("lora.rank=16 lora.train=[head,norms]")) - state(lora) == 16 * (table + norms)
    offloaded = rank("lora.rank=16 train.offload=true")
    assert lora["activations_bytes"] - offloaded["activations_bytes"] == 30 * 2048 * 4096 * 2
    Path("teacher").mkdir()
    Path("teacher/config.json").write_text(json.dumps(to_config(load_preset("llama3.2_1B"))))
    distill = "lora.rank=16 train.task=distill distill.teacher=teacher distill.data=text"
    taught = rank(distill)
    assert state(taught) - state(lora) == pytest.approx(2 * 1_235_814_400, abs=2 * 2048)
    its_linears = 1_235_814_400 - (128256 + 33) * 2048
    assert state(taught) - state(rank(f"{distill} distill.teacher_precision=fp8")) == its_linears


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        ("a100", "A100 has no FP8"),
        ("mi300x", "MI300X has only the FNUZ"),
        ("mi325x", "MI325X has only the FNUZ"),
    ],
)
def test_an_fp8_teacher_is_refused_on_a_card_without_its_format(primus, card, reason):
    Path("config.json").write_text(json.dumps(to_config(load_preset("smollm2_135M"))))
    job = "project memory train.task=distill distill.teacher=./ distill.data=text"
    refused = primus(f"{job} distill.teacher_precision=fp8 --hardware {card}")
    assert (refused.code, f"distill.teacher_precision: {reason}" in refused.err) == (2, True)
    assert primus(f"{job} --hardware {card}").code == 0
    assert primus(f"{job} distill.teacher_precision=fp8 --hardware mi355x").code == 0


def test_qlora_of_an_8b_model_fits_a_24_gb_card_and_its_laptop_namesake_is_unknown(project):
    settings = f"memory {LLAMA} --hardware rtx4090 --gpus 1 train.micro_batch_size=1"
    assert project(f"{settings} lora.quantize=nf4")["fits"]
    assert hardware_for_card("NVIDIA GeForce RTX 4090").memory_gib == 24
    assert hardware_for_card("NVIDIA GeForce RTX 4090 Laptop GPU") is None


@pytest.mark.parametrize(("length", "stored"), [(8192, 9 * 8192**2), (32768, 0)])
def test_wide_heads_store_as_many_heads_scores_as_fit(project, workdir, length, stored):
    """A causal head's are half a square in bf16, and the limit is 576 MiB."""
    (workdir / "portable.yaml").write_text("version: 1\nbase: h100\nhopper_kernels: false")
    job = f"memory {LLAMA} model.head_dim=256 model.vocab_size=1024 data.seq_length={length} --hardware"
    hopper, portable = (project(f"{job} {card}")["ranks"][0] for card in ("h100", "portable.yaml"))
    assert hopper["workspace_bytes"] - portable["workspace_bytes"] == stored


def test_tensor_ranks_split_all_but_the_norms(project):
    (rank,) = project(f"memory {LLAMA} parallel.tensor=2")["ranks"]
    assert 2 * rank["parameters"] == PARAMETERS + 65 * 4096


def test_experts_are_whole_on_the_tensor_ranks_of_pytorch_and_split_on_maxtexts(project):
    command = "memory --model mixtral_8x7B parallel.tensor=2 parallel.expert=4 --gpus 8"
    (whole,), (titan,), (split,) = (
        project(command, each)["ranks"] for each in ("megatron", "titan", "maxtext")
    )
    experts = 32 * 2 * 3 * 4096 * 14336
    assert whole["parameters"] == titan["parameters"] == split["parameters"] + experts // 2
    # Two ranks hold the same experts, and four the same dense weights.
    state = 12 * (experts / 2 + (whole["parameters"] - experts) / 4)
    assert whole["optimizer_bytes"] == titan["optimizer_bytes"] == state


def test_titan_shards_the_experts_state_over_tensor_ranks_even_with_no_other_sharding(project):
    (rank,) = project("memory --model mixtral_8x7B parallel.tensor=2 parallel.shard=none --gpus 4", "titan")[
        "ranks"
    ]
    assert rank["optimizer_bytes"] == 12 * (rank["parameters"] - 32 * 8 * 3 * 4096 * 14336 / 2)


def test_pipeline_ranks_hold_the_model_once_and_fewer_micro_batches_each(project):
    ranks = project(f"memory {LLAMA} parallel.pipeline=4 train.micro_batch_size=1")["ranks"]
    assert sum(rank["parameters"] for rank in ranks) == PARAMETERS
    each = [rank["activations_bytes"] / (4 - rank["rank"]) for rank in ranks[:3]]
    assert each[0] - 8 * 2048 == each[1] == each[2]  # the first rank also keeps the tokens


@pytest.mark.parametrize(
    ("backend", "own", "counts"),
    [
        ("megatron", {"decoder_first_pipeline_num_layers": 1}, (1, 3, 3, 3)),
        (
            "megatron",
            {f"account_for_{end}_in_pipeline_split": True for end in ("embedding", "loss")},
            (2, 3, 3, 2),
        ),
        ("megatron", {"pipeline_model_parallel_layout": "Et*4|(ttt|)*2L"}, (4, 3, 3, 0)),
        ("titan", {}, (2, 3, 3, 2)),
        ("megatron", {}, (2, 3, 3, 2)),
        ("titan", {"parallelism.pipeline_parallel_first_stage_less_layers": 1}, (2, 3, 3, 2)),
    ],
)
def test_uneven_stages(workdir, backend, own, counts):
    experiment = load_experiment(None, ["model.num_layers=10", "parallel.pipeline=4"], backend=backend)
    job = ProjectedJob.of(
        changed(experiment, {f"{backend}.{key}": own[key] for key in own}), 4, load_hardware("h100")
    )
    assert tuple(sum(count for _, count in stage.layers) for stage in job.stages) == counts


@pytest.mark.parametrize(
    ("given", "more"), [(f"{LLAMA} --gpus 8 data.seq_length=8192", False), (LLAMA, True)]
)
def test_the_change_that_is_offered_fits(project, given, more):
    found = project(f"memory {given}")
    assert not found["fits"]
    after = project(f"memory {given} {shlex.join(found['change']['overrides'])}")
    assert (after["fits"], after["peak_bytes"]) == (True, found["change"]["peak_bytes"])
    assert after["gpus"] == found["change"]["gpus"]
    assert (after["gpus"] > found["gpus"]) == more
    assert more or len(found["change"]["overrides"]) == 1


def test_a_step_adds_up_and_virtual_stages_shrink_its_bubble(project):
    command = f"performance {LLAMA} parallel.pipeline=4 train.micro_batch_size=1 train.steps=50 --gpus 8"
    plain, interleaved = project(command), project(f"{command} parallel.virtual_stages=4")
    parts = plain["pipeline_time"] + plain["synchronization_time"] + plain["optimizer_time"]
    assert plain["step_time"] == pytest.approx(parts) == plain["time_to_finish"] / 50
    assert plain["tokens_per_second_per_gpu"] == pytest.approx(16 * 2048 / 8 / parts)
    assert 0 < interleaved["ranks"][3]["bubble_ratio"] < plain["ranks"][3]["bubble_ratio"] / 2
    assert project(command.replace("performance", "pipeline"))["step_time"] == plain["pipeline_time"]


def test_with_free_memory_and_no_losses_a_step_is_its_flops(project):
    ideal = "matmul_efficiency: 1, attention_efficiency: 1, recurrence_share: 1, memory_gb_s: 1e12, bf16_tflops: 1"
    Path("ideal.yaml").write_text(f"{{version: 1, base: h100, memory_gib: 1e6, {ideal}}}")
    for model in ("llama3.1_8B", "deepseek_v3", "qwen3_5_35B_A3B"):
        assert project(f"performance --model {model} --hardware ideal.yaml")["mfu"] == pytest.approx(
            1, rel=1e-3
        )


def test_collectives_use_the_slowest_link_that_they_cross():
    ideal = {"collective_efficiency": 1, "link_latency_us": 0, "network_latency_us": 0}
    card = load_hardware("h100").model_copy(update=ideal)
    assert Group(card, 8, 1).gather(450e9) == pytest.approx(7 / 8)
    assert Group(card, 16, 1).gather(8 * 50e9) == pytest.approx(15 / 16)
    assert Group(card, 4, 8).gather(50e9) == pytest.approx(3 / 4)
    assert Group(card, 16, 1).all_to_all(50e9) == pytest.approx(1 / 2)
    assert (Group(card, 2, 4).send(450e9), Group(card, 4, 4).send(50e9)) == pytest.approx((1, 1))


def test_the_manual_has_the_comparison_with_published_figures(workdir):
    table = runpy.run_path(ROOT / "benchmarks/published.py")["table"]()
    assert table in (ROOT / "docs/results.md").read_text()
    assert max(abs(float(row.split("|")[7].strip(" %"))) for row in table.splitlines()[2:]) < 15


def test_the_manual_has_the_comparison_with_runs_on_a_gpu(workdir, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(ROOT / "benchmarks/projection.py")
    results = json.loads(benchmark["RESULTS"].read_text())
    assert benchmark["table"](results) in (ROOT / "docs/results.md").read_text()
    assert max(abs(benchmark["errors"](*each)[0]) for each in results.items()) < 0.05


@pytest.mark.parametrize(("model", "warns"), [("mamba2_370M", True), ("llama3.2_1B", False)])
def test_layers_too_quick_for_the_host_get_a_note(project, model, warns):
    job = f"performance --model {model} data.seq_length=4096 train.micro_batch_size=4 train.cuda_graphs=false"
    notes = project(job)["notes"]
    assert any("the host may not keep up" in note for note in notes) == warns


def test_a_step_is_never_quicker_than_its_host(project, workdir):
    job = "performance --model mamba2_370M data.seq_length=512 train.micro_batch_size=1 train.global_batch_size=2"
    (workdir / "slow.yaml").write_text("version: 1\nbase: h100\nhost_layer_ms: 10")
    (workdir / "free.yaml").write_text("version: 1\nbase: h100\nhost_layer_ms: 0")
    eager = f"{job} train.cuda_graphs=false"
    assert project(f"{eager} --hardware slow.yaml")["pipeline_time"] == pytest.approx(2 * 48 * 0.010)
    free = project(f"{eager} --hardware free.yaml")
    slow, quick = (project(f"{job} --hardware {host}.yaml")["pipeline_time"] for host in ("slow", "free"))
    assert slow == quick < free["pipeline_time"]  # with CUDA graphs
    assert free["pipeline_time"] < 0.1
    assert not any("host" in note for note in free["notes"])


@pytest.mark.parametrize(
    ("settings", "graphs"),
    [
        ("", True),
        ("train.precision=fp8", True),
        ("--gpus 2", False),
        ("lora.rank=4", False),
        ("train.global_batch_size=33", False),
        ("data.document_masking=true", False),
        ("model.moe.swiglu_limit=7", False),
    ],
)
def test_graphs_spare_the_host_only_the_experts_that_they_capture(project, workdir, settings, graphs):
    (workdir / "slow.yaml").write_text("version: 1\nbase: h100\nhost_layer_ms: 1000")
    job = "--model qwen3_30B_A3B model.num_layers=2 data.seq_length=512 train.micro_batch_size=1"
    assert (project(f"performance --hardware slow.yaml {job} {settings}")["pipeline_time"] < 1) == graphs


def test_where_the_host_decides_search_says_so_and_recomputes_nothing(project):
    found = project(
        "search --model smollm2_135M data.seq_length=512 train.cuda_graphs=false --gpus 8 --top 1"
    )
    assert found["layouts"][0]["recompute"] == "none"
    assert any("the host may not keep up" in note for note in found["notes"])


@pytest.mark.parametrize("backend", ["megatron", "titan"])
def test_each_layout_found_is_accepted_and_projects_alike(primus, project, backend):
    given = "--model qwen3_30B_A3B model.num_layers=23 data.seq_length=4096"
    layouts = project(f"search {given} --gpus 16 --top 3", backend)["layouts"]
    assert len(layouts) == 3
    assert layouts == sorted(layouts, key=lambda each: each["step_time"])
    for layout in layouts:
        settings = f"{given} {shlex.join(layout['overrides'])}"
        assert primus(f"config check {settings}", backend).code == 0
        alone = project(f"performance {settings}", backend)
        assert (alone["fits"], alone["gpus"], alone["step_time"]) == (True, 16, layout["step_time"])


def test_no_layout_beats_the_first_that_is_found(project):
    given = ["model=llama3.1_8B", "data.seq_length=4096", "train.global_batch_size=32"]
    experiment, times = load_experiment(None, given, backend="megatron"), []
    keys = ("parallel.tensor", "parallel.pipeline", "parallel.virtual_stages", "train.micro_batch_size")
    others = {"train.recompute": ("none", "selective", "full"), "parallel.shard": ("auto", "weights")}
    for values in itertools.product(*[(1, 2, 4, 8)] * 4, *others.values()):
        changes = dict(zip((*keys, *others), values, strict=True))
        try:
            job = ProjectedJob.of(changed(experiment, changes), 8, load_hardware("h100"))
            job.check(require_backend("megatron"))
        except ConfigError:
            continue
        times += [project_step(job).total] if fits(job) else []
    assert project(f"search {shlex.join(given)} --gpus 8 --top 1")["layouts"][0]["step_time"] == min(times)


def test_search_keeps_what_the_command_line_sets(project):
    layouts = project(f"search {LLAMA} --gpus 8 parallel.tensor=4 --top 5")["layouts"]
    assert [layout["tensor"] for layout in layouts] == [4] * 5


def test_deepseek_v3_on_2048_gpus_is_quick(project):
    given, start = "--model deepseek_v3 data.seq_length=4096", time.process_time()
    best = project(f"search {given} --gpus 2048")["layouts"][0]
    searched = time.process_time()
    assert project(f"performance {given} {shlex.join(best['overrides'])}")["fits"]
    assert (searched - start < 5, time.process_time() - searched < 1) == (True, True)


def test_it_needs_no_framework(workdir):
    code = (
        "import sys; from primus_core.cli import main; main(['project', 'performance']); "
        "sys.exit(bool({'torch', 'jax'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert CAVEAT in done.stdout


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA GB200", 2500), ("AMD MI300X", 1307)],
)
def test_cards_are_known_by_their_drivers_names(name, peak):
    assert hardware_for_card(name).bf16_tflops == peak


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: h100", "needs `version: 1`"),
        ("version: 2", "hardware files of version 1"),
        ("version: 1\nbase: h1000", "Did you mean h100?"),
        ("version: 1\nbase: h100\nmemory_gb: 40", "card.yaml:3"),
        ("version: 1\nbase: h100\nmatmul_efficiency: 65", "matmul_efficiency: expected"),
        ("version: 1\nmemory_gib: 40", "bf16_tflops: needs a value"),
        ("version: 1\nbase: h100\nmemory_gib: 3", "leaves nothing"),
    ],
)
def test_mistakes_in_a_hardware_file(primus, text, message):
    Path("card.yaml").write_text(text)
    result = primus("project memory --hardware card.yaml")
    assert (result.code, message in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("memory --hardware mi300", 2, "Did you mean mi300x?"),
        ("memory --gpus 12", 2, "whole nodes"),
        ("memory train.kernels=stock", 2, "only for Primus's kernels"),
        ("performance train.precision=mxfp8", 2, "mxfp8 is not modelled"),
        ("performance train.precision=fp8 --hardware a100", 2, "A100 has no FP8"),
        (
            "performance --measure --hardware mi300x launch.device=cpu",
            2,
            "nothing is saved for this model on MI300X",
        ),
        ("memory --gpus 2 parallel.shard=weights optimizer.name=muon", 2, "Muon's state is not sharded"),
        ("search --gpus 2 parallel.shard=weights optimizer.name=muon", 2, "Muon's state is not sharded"),
        ("search --top 0", 2, "at least 1"),
        ("search --model llama3.1_405B --gpus 8", 1, "no layout is projected to fit"),
    ],
)
def test_mistakes(primus, command, code, message):
    result = primus(f"project {command}", "megatron")
    assert (result.code, message in result.err) == (code, True), result.err


@pytest.mark.parametrize(("length", "warns"), [(1024, False), (8192, True)])
def test_train_warns_before_it_starts(primus, monkeypatch, length, warns):
    def stop(*arguments):
        raise ConfigError("stopped before the ranks start")

    monkeypatch.setattr(launch, "find_machine", lambda experiment: H100)
    monkeypatch.setattr(launch, "prepared_batches", stop)
    result = primus(f"train {LLAMA} data.mock=true data.seq_length={length}", "megatron")
    assert "stopped before" in result.err
    assert ("projected not to fit" in result.err) == ("GiB, with: " in result.err) == warns


@pytest.mark.parametrize(
    ("length", "start"), [(1024, "It was projected to fit"), (8192, "It is projected to need")]
)
def test_advice_after_running_out_of_memory(workdir, length, start):
    settings = ["model=llama3.1_8B", "data.mock=true", f"data.seq_length={length}"]
    experiment, backend = load_experiment(None, settings, backend="megatron"), require_backend("megatron")
    advice = out_of_memory_advice(
        experiment, make_plan(experiment, backend, H100, workdir / "run")[0], backend
    )
    assert advice.startswith(start)
    assert " with: " in advice


def test_a_pipeline_beyond_the_projection_still_trains(workdir):
    experiment = load_experiment(None, ["data.mock=true", "parallel.pipeline=2"], backend="megatron")
    experiment = changed(experiment, {"megatron.pipeline_model_parallel_layout": "Et|t|t|tL"})
    backend = require_backend("megatron")
    assert "cannot be projected" in fit_warning(
        experiment, make_plan(experiment, backend, H100, workdir)[0], backend
    )
