from functools import partial

import pytest
import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from primus_kernels import moe_route


def oracle(logits, top_k, score="softmax", normalize=True, scale=1.0):
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    probs = scores.topk(top_k).values
    probs = probs / probs.sum(-1, keepdim=True) if normalize else probs
    return probs * scale, scores / scores.sum(-1, keepdim=True)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("experts", "top_k", "options", "dtype"),
    [(60, 6, {"scale": 2.5}, torch.float32), (8, 1, {"normalize": False}, torch.bfloat16)],
)
def test_matches_fp64(score, experts, top_k, options, dtype, impl, device, assert_matches):
    logits = (torch.rand(3, 7, experts, device=device).argsort() * 4 / experts - 2).to(dtype).requires_grad_()
    options = {"top_k": top_k, "score": score, **options}
    assert torch.equal(moe_route(logits, **options, impl=impl)[1], logits.topk(top_k).indices)
    assert_matches(lambda z: moe_route(z, **options, impl=impl)[::2], partial(oracle, **options), logits)


@pytest.mark.parametrize("used", [0, 1])
def test_transposed_logits_with_one_output_used(used, impl, device, assert_matches):
    def ours(logits):
        return moe_route(logits.t(), 3, score="sigmoid", impl=impl)[::2][used][:, 1]

    logits = torch.randn(12, 5, device=device, requires_grad=True)
    assert_matches(ours, lambda z: oracle(z.t(), 3, "sigmoid")[used][:, 1], logits)


def test_ties_go_to_the_lower_expert_and_nan_stays_in_range(impl, device):
    logits = torch.zeros(2, 6, device=device)
    logits[1] = torch.nan
    probs, experts, _ = moe_route(logits, 3, num_groups=3, top_groups=2, impl=impl)
    assert experts.tolist() == [[0, 1, 2]] * 2
    assert probs[1].isnan().all()


def test_no_tokens(impl, device):
    logits = torch.zeros(0, 8, device=device, requires_grad=True)
    moe_route(logits, 2, impl=impl)[0].sum().backward()
    assert logits.grad.shape == (0, 8)


def test_bias_and_groups_choose_as_deepseek_v3_does(impl, device, assert_close):
    routing = {"n_routed_experts": 30, "num_experts_per_tok": 4, "n_group": 5, "topk_group": 2}
    sizes = {
        "vocab_size": 8,
        "hidden_size": 16,
        "moe_intermediate_size": 8,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
    }
    layers = {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    config = DeepseekV3Config(**routing, **sizes, **layers, initializer_range=0.3)
    block = DeepseekV3ForCausalLM(config).model.layers[0].mlp.to(device)
    bias = block.gate.e_score_correction_bias.normal_(std=0.2).add_(1)
    x = torch.randn(19, 16, device=device)
    seen = []
    block.experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[1:]))
    block(x[None])

    options = {"score": "sigmoid", "scale": config.routed_scaling_factor, "expert_bias": bias, "impl": impl}
    probs, experts, _ = moe_route(x @ block.gate.weight.t(), 4, num_groups=5, top_groups=2, **options)
    dense = torch.zeros(19, 30, device=device)
    assert_close(dense.scatter(1, experts, probs), dense.scatter(1, *seen))


def test_bad_inputs_are_named():
    logits = torch.zeros(2, 8)
    with pytest.raises(ValueError, match="top_k must be from 1 to the 4 eligible experts, not 5"):
        moe_route(logits, 5, num_groups=2, top_groups=1)
    with pytest.raises(ValueError, match="8 experts do not form 3 equal groups"):
        moe_route(logits, 2, num_groups=3, top_groups=1)
    with pytest.raises(ValueError, match=r"top_groups must be from 1 to num_groups \(2\), not None"):
        moe_route(logits, 2, num_groups=2)
    with pytest.raises(ValueError, match="not 'relu'"):
        moe_route(logits, 2, score="relu")
