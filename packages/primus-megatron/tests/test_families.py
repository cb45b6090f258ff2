"""Each family of models on the real Megatron, against transformers."""

import pytest
import torch
from harness.families import FAMILIES, plain, smooth
from harness.hybrid import ZEBRA
from harness.oracle import assert_follows, experiment_and_batches, mean_loss, open_model, replay
from harness.sources import random_model
from harness.tiers import nightly, slow

pytestmark = pytest.mark.e2e


def test_ten_steps(train, family):
    run = train(plain(family))
    assert_follows(run, replay(run))
    assert run.column("loss")[-1] < run.column("loss")[0] - 1
    assert "never_called" not in run.column("status", "patch")


def test_selective_recompute_builds_no_extension(train, workdir):
    train(f"train.recompute=selective train.steps=1 env.TORCH_EXTENSIONS_DIR={workdir / 'built'}")
    assert not (workdir / "built").exists()


def test_zebra_llama_follows_transformers_parts(train):
    run = train(ZEBRA)
    assert_follows(run, replay(run))
    assert run.column("loss")[-1] < run.column("loss")[0] - 1


@pytest.mark.slow
def test_grok_follows_mixtral_and_with_a_shared_expert_learns(train):
    shape = plain("mixtral").removeprefix("model=mixtral_8x7B")
    run = train(f"model=grok1 {shape}")
    assert_follows(run, replay(run))
    losses = train(f"model=grok2 {shape} model.moe.shared_ffn_hidden_size=32").column("loss")
    assert losses[-1] < losses[0] - 1


@pytest.mark.slow
def test_an_imported_model_gives_transformers_loss_and_every_gradient(train, primus, family):
    theirs = random_model(FAMILIES[family], "in")
    # With no momentum and a huge epsilon, one AdamW step subtracts the gradient times lr / eps.
    step = "train.steps=1 optimizer='{lr: 1e12, min_lr: 0, eps: 1e10, warmup_steps: 0, weight_decay: 0, clip_grad: 0}'"
    shape = (
        "model.ffn_hidden_size=0"
        if family == "mamba2"
        else "model.moe.balance_loss=0 model.moe.bias_update_rate=0"
    )
    run = train(f"model.from=in data.tokenizer=bytes {shape} {step} eval.steps=0")
    loss = mean_loss(theirs, experiment_and_batches(run)[1].train(range(8)))
    loss.backward()
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-6)
    assert primus(f"export {run.folder} --to out").code == 0
    after = dict(open_model("out").named_parameters())
    largest = max(weight.grad.abs().max() for weight in theirs.parameters())
    for name, before in theirs.named_parameters():
        error = ((before - after[name]) / 100 - before.grad).abs().max()
        assert error < 1e-5 * largest, name


@pytest.mark.nightly
def test_import_then_export_returns_the_same_tensors(train, primus, family):
    theirs = random_model(FAMILIES[family], "in")
    shape = "model.ffn_hidden_size=0" if family == "mamba2" else "model.moe.bias_update_rate=0"
    run = train(
        f"model.from=in data.tokenizer=bytes {shape} train.steps=1 optimizer.lr=0 optimizer.min_lr=0 eval.steps=0"
    )
    primus(f"export {run.folder} --to out")
    torch.testing.assert_close(open_model("out").state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


OVERLAP = "parallel.expert=2 moe_shared_expert_overlap=true"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", "parallel.expert=2"),
        slow("deepseek_v3", "parallel.tensor=2"),
        nightly("deepseek_v3", "parallel.expert=2 overlap_grad_reduce=true overlap_param_gather=true"),
        slow("gpt_oss", "parallel.context=2 parallel.expert=2"),
        slow("qwen3_5", "parallel.pipeline=2"),
        nightly("qwen3_5", "train.recompute=selective pre_gated_delta_rule_impl=unfused"),
        nightly("mamba2", "train.recompute=selective"),
        nightly("deepseek_v3", "train.recompute=full"),
        nightly("mixtral", "train.micro_batch_size=8"),
        nightly("qwen3_5", f"{OVERLAP} train.recompute=selective"),
        nightly("deepseek_v3", f"{OVERLAP} parallel.tensor=2 train.recompute=full"),
        nightly("deepseek_v3", "parallel.expert=2 train.recompute=selective"),
        nightly("gpt_oss", "parallel.tensor=2 parallel.expert=2"),
        nightly("llama4_scout", "parallel.tensor=2"),
        nightly("llama4_maverick", "parallel.pipeline=2 parallel.expert=2"),
        nightly("deepseek_v2_lite", "parallel.context=2"),
        nightly("qwen3_moe", "parallel.expert=2 launch.processes=4"),
        nightly("mamba2", "launch.processes=2 overlap_grad_reduce=true overlap_param_gather=true"),
    ],
)
def test_layouts_and_recompute_follow_the_plain_run_with_balancing_on(train, baseline, name, settings):
    model = smooth(name) + ("" if name == "mamba2" else " model.moe.balance_loss=0.1 data.mask_eos=true")
    one, other = baseline(model), train(f"{model} {settings}")
    for field in ("loss", "grad_norm", *(() if name == "mamba2" else ("balance_loss",))):
        assert other.column(field) == pytest.approx(one.column(field), rel=2e-5), field
    assert other.column("loss", "eval") == pytest.approx(one.column("loss", "eval"), abs=1e-4)


def test_the_balance_loss_is_taken_for_each_row(train):
    run = train(f"{FAMILIES['qwen3_moe']} model.moe.balance_loss=0.5 train.steps=1")
    batch = experiment_and_batches(run)[1].train(range(8))
    replay(run)
    model = open_model(run.folder / "oracle")
    total = 0
    for logits in model(torch.from_numpy(batch.tokens), output_router_logits=True).router_logits:
        scores = logits.view(8, 16, 4).softmax(-1)
        picks = torch.zeros_like(scores).scatter(-1, scores.topk(2).indices, 1 / 2)
        total = total + 4 * (picks.mean(1) * scores.mean(1)).sum(-1).mean()
    (mean_loss(model, batch) + 0.5 * total).backward()
    assert run.column("balance_loss") == pytest.approx([total.item() / 2], rel=1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert run.column("grad_norm") == pytest.approx([norm.item()], rel=1e-5)


@pytest.mark.slow
def test_experts_and_their_bias_resume_on_another_layout(train, primus):
    model = f"{FAMILIES['deepseek_v3']} model.moe.bias_update_rate=0.01 optimizer.decay_steps=10"
    whole = train(model)
    train(f"{model} parallel.expert=2 train.steps=5", output="halves")
    assert train(model, output="halves").column("loss") == pytest.approx(whole.column("loss")[5:], abs=1e-4)
    primus(f"export {whole.folder} --to out")
    assert open_model("out").model.layers[1].mlp.gate.e_score_correction_bias.abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "qwen3_5", "mamba2"])
def test_bf16_from_the_native_initialiser_learns(train, name):
    losses = train(f"{FAMILIES[name]} model.init=native train.precision=bf16").column("loss")
    assert losses[-1] < losses[0] - 1
