"""The families with experts, on the real TorchTitan, against transformers."""

import shlex
from functools import partial

import pytest
import torch
import transformers
from harness.oracle import assert_follows, experiment_and_batches, mean_loss, open_model, replay
from harness.tiers import nightly, slow

from primus_core import load_experiment
from primus_core.model.huggingface import to_config

pytestmark = pytest.mark.e2e

SMALL = "model.init=portable model.num_heads=4 model.head_dim=8 model.moe.ffn_hidden_size=16 train.steps=5"
FOUR = f"{SMALL} model.moe.experts=4 model.moe.top_k=2 model.num_kv_heads=2"
LATENT = (
    f"{SMALL} model.moe.experts=8 model.moe.top_k=2 model.moe.groups=2 model.moe.top_groups=1 "
    "model.moe.shared_ffn_hidden_size=32 model.moe.dense_layers=1 "
    "model.latent_attention='{q_rank: 24, kv_rank: 16, rope_dim: 4, value_dim: 8}'"
)
MODELS = {
    "mixtral": f"model=mixtral_8x7B {FOUR}",
    "qwen3_moe": f"model=qwen3_30B_A3B {FOUR}",
    "deepseek_v2": f"model=deepseek_v2 {LATENT.replace('q_rank: 24', 'q_rank: null')}",
    "deepseek_v3": f"model=deepseek_v3 {LATENT}",
    "gpt_oss": f"model=gpt_oss_20B {FOUR} model.window=5 model.moe.swiglu_limit=0.7",
    "llama4": (
        f"model=llama4_17B16E {FOUR} model.moe.shared_ffn_hidden_size=16 model.window=6 "
        "model.mixers=[chunked,unrotated]"
    ),
}
# transformers has neither a balance loss for each row nor a bias that moves.
UNBALANCED = "model.moe.balance_loss=0 model.moe.bias_update_rate=0"


@pytest.fixture
def train(train):
    return partial(train, backend="titan")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", ""),
        ("deepseek_v2", ""),
        slow("deepseek_v3", "train.kernels=stock parallel.expert=2"),
        slow("gpt_oss", "parallel.expert=2"),
        ("llama4", ""),
        slow("qwen3_moe", "train.kernels=stock"),
        nightly("llama4", "parallel.tensor=2"),
    ],
)
def test_an_imported_model_follows_transformers_to_the_same_weights(train, primus, name, settings):
    config = to_config(load_experiment("small.yaml", shlex.split(MODELS[name])).model)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)  # ones and zeros would hide a tensor's misuse
    model.save_pretrained("theirs")
    biases = [weight for key, weight in model.named_parameters() if key.endswith("bias")]

    def decays(weight):
        """transformers stacks the experts' biases, which gives them two dimensions."""
        return weight.ndim > 1 and not any(torch.equal(weight.float(), bias) for bias in biases)

    run = train(f"model.from=theirs data.tokenizer=bytes {UNBALANCED} train.steps=5 {settings}")
    curve = replay(run, decays=decays)
    assert_follows(run, curve)
    assert "never_called" not in run.column("status", "patch")
    assert primus(f"export {run.folder} --to exported").code == 0
    torch.testing.assert_close(
        open_model("exported").state_dict(), curve.model.state_dict(), atol=1e-3, rtol=0
    )


def test_the_balance_loss_is_a_mean_over_rows_and_reaches_the_gradient(train):
    run = train(f"{MODELS['qwen3_moe'].replace('steps=5', 'steps=1')} model.moe.balance_loss=0.5")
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
def test_a_layout_follows_one_rank_with_balancing_on(train, name, layout):
    model = f"{MODELS[name]} model.moe.balance_loss=0.1 model.moe.bias_update_rate=0.02 data.mask_eos=true"
    if name == "gpt_oss":
        model += " model.moe.swiglu_limit=7"  # see `smooth` in harness/families.py
    one, split = train(model), train(f"{model} {layout}")
    for field in ("loss", "grad_norm", "balance_loss"):
        assert split.column(field) == pytest.approx(one.column(field), rel=1e-4), field
    assert split.column("loss", "eval") == pytest.approx(one.column("loss", "eval"), abs=1e-4)


@pytest.mark.slow
def test_the_expert_bias_evens_the_load_and_resumes_on_another_layout(train):
    model = f"{MODELS['deepseek_v3']} model.moe.bias_update_rate=0.02 optimizer.decay_steps=5"
    whole = train(model)
    train(f"{model.replace('train.steps=5', 'train.steps=3')} parallel.expert=2", output="moved")
    assert train(model, output="moved").column("loss") == pytest.approx(whole.column("loss")[3:], abs=1e-4)
    still = train(model.replace("rate=0.02", "rate=0"))
    assert whole.column("balance_loss")[-1] < still.column("balance_loss")[-1]


@pytest.mark.parametrize("name", ["gpt_oss", nightly("deepseek_v3")])
def test_bf16_learns_from_titans_initialiser_and_random_routing(train, name):
    model = MODELS[name].replace("init=portable", "init=native").replace("steps=5", "steps=10")
    losses = train(f"{model} train.precision=bf16 model.moe.force_balance=true").column("loss")
    assert losses[-1] < losses[0] - 1
