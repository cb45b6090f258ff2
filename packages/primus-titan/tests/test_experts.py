"""The families with experts, on the real TorchTitan, against transformers."""

from functools import partial

import pytest
import torch
from harness.families import FAMILIES, smooth
from harness.oracle import assert_follows, experiment_and_batches, mean_loss, open_model, replay
from harness.sources import random_model
from harness.tiers import nightly, slow

pytestmark = pytest.mark.e2e

# transformers has neither a balance loss for each row nor a bias that moves.
UNBALANCED = "model.moe.balance_loss=0 model.moe.bias_update_rate=0"


@pytest.fixture
def train(train):
    return partial(train, backend="titan")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", ""),
        ("deepseek_v2_lite", ""),
        ("deepseek_v2", ""),
        slow("deepseek_v3", "train.kernels=stock parallel.expert=2"),
        slow("gpt_oss", "parallel.expert=2"),
        ("llama4_scout", ""),
        ("llama4_maverick", ""),
        slow("qwen3_moe", "train.kernels=stock"),
        nightly("llama4_maverick", "parallel.tensor=2"),
    ],
)
def test_an_imported_model_follows_transformers_to_the_same_weights(train, primus, name, settings):
    random_model(FAMILIES[name], "theirs")
    run = train(f"model.from=theirs data.tokenizer=bytes {UNBALANCED} train.steps=5 {settings}")
    curve = replay(run)
    assert_follows(run, curve)
    assert "never_called" not in run.column("status", "patch")
    assert primus(f"export {run.folder} --to exported").code == 0
    torch.testing.assert_close(
        open_model("exported").state_dict(), curve.model.state_dict(), atol=1e-3, rtol=0
    )


def test_the_balance_loss_is_a_mean_over_rows_and_reaches_the_gradient(train):
    run = train(f"{FAMILIES['qwen3_moe']} train.steps=1 model.moe.balance_loss=0.5")
    replay(run)  # writes the first weights
    model = open_model(run.folder / "oracle")
    batch = experiment_and_batches(run)[1].train(range(8))
    layers = model(torch.from_numpy(batch.tokens), output_router_logits=True).router_logits
    scores = torch.stack(layers).view(2, 8, 16, 4).softmax(-1)  # layer, row, token, expert
    chosen = torch.nn.functional.one_hot(scores.topk(2).indices, 4).double().mean((2, 3))
    balance = 4 * (chosen * scores.mean(2)).sum(-1).mean(1)
    (mean_loss(model, batch) + 0.5 * balance.sum()).backward()
    assert run.column("balance_loss") == pytest.approx([balance.mean().item()], rel=1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert run.column("grad_norm") == pytest.approx([norm.item()], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("deepseek_v3", "parallel.context=2 parallel.expert=2 train.recompute=full"),
        nightly("qwen3_moe", "parallel.pipeline=2 parallel.schedule=zb-h1"),
        nightly("qwen3_moe", "parallel.tensor=2 parallel.expert=2 train.recompute=selective"),
        nightly("deepseek_v3", "parallel.pipeline=2 parallel.expert=2"),
        nightly("mixtral", "parallel.expert=2 launch.processes=4 parallel.shard_ranks=2"),
        nightly("gpt_oss", "parallel.expert=2 launch.processes=4 parallel.shard=optimizer"),
    ],
)
def test_a_layout_follows_one_rank_with_balancing_on(train, baseline, name, layout):
    balanced = "model.moe.balance_loss=0.1 model.moe.bias_update_rate=0.02 data.mask_eos=true"
    model = f"{smooth(name)} {balanced} train.steps=5"
    one, split = baseline(model), train(f"{model} {layout}")
    for field in ("loss", "grad_norm", "balance_loss"):
        assert split.column(field) == pytest.approx(one.column(field), rel=1e-4), field
    assert split.column("loss", "eval") == pytest.approx(one.column("loss", "eval"), abs=1e-4)


@pytest.mark.slow
def test_the_expert_bias_evens_the_load_and_resumes_on_another_layout(train):
    model = f"{FAMILIES['deepseek_v3']} train.steps=5 model.moe.bias_update_rate=0.02 optimizer.decay_steps=5"
    whole = train(model)
    train(f"{model} train.steps=3 parallel.expert=2", output="moved")
    assert train(model, output="moved").column("loss") == pytest.approx(whole.column("loss")[3:], abs=1e-4)
    still = train(model.replace("rate=0.02", "rate=0"))
    assert whole.column("balance_loss")[-1] < still.column("balance_loss")[-1]


@pytest.mark.parametrize("name", ["gpt_oss", nightly("deepseek_v3")])
def test_bf16_learns_from_titans_initialiser_and_random_routing(train, name):
    model = f"{FAMILIES[name]} model.init=native"
    losses = train(f"{model} train.precision=bf16 model.moe.force_balance=true").column("loss")
    assert losses[-1] < losses[0] - 1
