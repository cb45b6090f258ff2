"""Transformer Engine's permutation kernels are pure Triton, so its Python wheel alone will do:

uv pip install --no-deps transformer-engine
"""

import importlib
import sys
from functools import partial
from importlib.machinery import PathFinder
from types import ModuleType

import torch
from timing import OURS, Case, randn
from torch.nn.functional import silu

from primus_kernels import (
    moe_experts,
    moe_mlp,
    moe_permute,
    moe_plan,
    moe_reorder_chunks,
    moe_route,
    moe_unpermute,
    swiglu,
)

# Tokens, width, experts, top k, an expert's FFN.
SHAPES = {
    "target": (16384, 2048, 128, 8, 768),
    "small": (2048, 1024, 16, 2, 512),
    "awkward": (15001, 2880, 60, 6, 1408),
}


def engine_kernels():
    """Import them without running the package's `__init__`, which loads its compiled library."""
    if not sys.modules.get("transformer_engine"):
        spec = PathFinder.find_spec("transformer_engine")
        if spec is None:
            raise ModuleNotFoundError("transformer-engine is not installed")
        for part in ("", ".common", ".pytorch", ".pytorch.triton"):
            package = sys.modules[f"transformer_engine{part}"] = ModuleType(f"transformer_engine{part}")
            package.__path__ = [spec.submodule_search_locations[0] + part.replace(".", "/")]
    return importlib.import_module("transformer_engine.pytorch.triton.permutation")


def engine_round_trip(experts, rows):
    kernels = engine_kernels()

    class RoundTrip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, probs, mask):
            tokens, width = x.shape
            ids = kernels.make_row_id_map(mask, tokens, experts)
            y = kernels.permute_with_mask_map(x, ids, None, None, None, tokens, experts, rows, width, None)[0]
            ctx.save_for_backward(y, ids, probs)
            return kernels.unpermute_with_mask_map(y, ids, probs, None, None, tokens, experts, width)[0]

        @staticmethod
        def backward(ctx, grad):
            (y, ids, probs), (tokens, width) = ctx.saved_tensors, grad.shape
            weighted = kernels.unpermute_with_mask_map_bwd_with_merging_probs
            dy, dprobs = weighted(grad, ids, y, probs, None, tokens, experts, rows, width)
            dx = kernels.unpermute_with_mask_map(dy, ids, None, None, None, tokens, experts, width)[0]
            return dx, dprobs, None

    return RoundTrip.apply


def sorted_round_trip(x, probs, chosen):
    order = chosen.flatten().argsort(stable=True)
    y = x[order // chosen.shape[1]]
    return (y[order.argsort()].view(*chosen.shape, -1) * probs[..., None]).sum(1).to(x.dtype)


def round_trip(name, tokens, width, experts, top_k, _):
    x = randn(tokens, width)
    probs, chosen = torch.rand(tokens, experts, device="cuda").topk(top_k)
    dense = torch.zeros(tokens, experts, device="cuda").scatter(1, chosen, probs)
    from_indices, from_mask = [x, probs.requires_grad_(), chosen], [x, dense.requires_grad_(), dense > 0]

    def ours(x, probs, routing):
        plan = moe_plan(routing, experts, top_k=top_k)
        return moe_unpermute(moe_permute(x, plan), plan, probs)

    if name == "Transformer Engine":
        return engine_round_trip(experts, tokens * top_k), from_mask
    if name == "eager":
        return sorted_round_trip, from_indices
    return ours, from_indices if name == OURS else from_mask


def route(name, tokens, _, experts, top_k, __):
    def eager(logits):
        scores = logits.softmax(-1)
        probs, chosen = scores.topk(top_k)
        return probs / probs.sum(-1, keepdim=True), chosen, scores

    functions = {OURS: partial(moe_route, top_k=top_k), "compiled": torch.compile(eager), "eager": eager}
    return functions[name], [randn(tokens, experts, dtype=torch.float32)]


def expert_counts(tokens, experts, top_k):
    return torch.randint(experts, (tokens * top_k,), device="cuda").bincount(minlength=experts)


def mlp(name, tokens, width, experts, top_k, ffn):
    def eager(x, gate_up, down, offsets):
        gate, up = torch._grouped_mm(x, gate_up.mT, offs=offsets).chunk(2, -1)
        return torch._grouped_mm(silu(gate) * up, down.mT, offs=offsets)

    weights = randn(experts, 2 * ffn, width, std=0.02), randn(experts, width, ffn, std=0.02)
    offsets = expert_counts(tokens, experts, top_k).cumsum(0).int()
    functions = {OURS: moe_experts, "compiled": torch.compile(eager), "eager": eager}
    return functions[name], [randn(tokens * top_k, width), *weights, offsets]


def block(name, tokens, width, experts, top_k, ffn):
    def ours(x, probs, gate_up, down, chosen, **options):
        return moe_mlp(x, moe_plan(chosen, experts), probs, gate_up, down, **options)

    def apart(x, probs, gate_up, down, chosen):
        plan = moe_plan(chosen, experts)
        inner = swiglu(torch._grouped_mm(moe_permute(x, plan), gate_up.mT, offs=plan.offsets))
        return moe_unpermute(torch._grouped_mm(inner, down.mT, offs=plan.offsets), plan, probs)

    probs, chosen = torch.rand(tokens, experts, device="cuda").topk(top_k)
    weights = randn(experts, 2 * ffn, width, std=0.02), randn(experts, width, ffn, std=0.02)
    functions = {OURS: ours, "primus, FP8 with cached weights": partial(ours, fp8=True, weight_cache={})}
    return functions.get(name, apart), [randn(tokens, width), probs.requires_grad_(), *weights, chosen]


def reorder(name, tokens, width, experts, top_k, _):
    rows = tokens * top_k
    x, sizes = randn(rows, width).detach(), expert_counts(tokens, experts, top_k)
    order = torch.arange(experts, device="cuda").view(4, -1).t().flatten()

    def engine(x, sizes, order):
        kernels = engine_kernels()
        ids = kernels.make_chunk_sort_map(sizes, order, rows, experts)
        return kernels.sort_chunks_by_map(x, ids, None, rows, width, True)[0]

    return moe_reorder_chunks if name == OURS else engine, [x, sizes, order]


def cases():
    for size, shape in SHAPES.items():
        tokens, width, experts, top_k, ffn = shape
        x, logits, flops = tokens * width * 2, tokens * experts * 4, 6 * tokens * top_k * width * ffn
        # The weighted backward also reads the experts' outputs, for the gradient of the weights.
        moved = (2 * (top_k + 1) * x, (3 * top_k + 2) * x)
        permuters = ["primus, from a mask", "Transformer Engine", "eager"]
        for op, build, peers, floor in [
            ("MoE map + permute + unpermute", round_trip, permuters, {"bytes": moved}),
            ("MoE chunk reordering", reorder, ["Transformer Engine"], {"bytes": (2 * top_k * x, 0)}),
            ("MoE router", route, ["compiled", "eager"], {"bytes": (2 * logits, 3 * logits)}),
            ("MoE expert MLP", mlp, ["compiled", "eager"], {"flops": (flops, 2 * flops)}),
            (
                "MoE block",
                block,
                ["primus, FP8 with cached weights", "grouped_mm, permuted apart"],
                {"flops": (flops, 2 * flops)},
            ),
        ]:
            contenders = {name: partial(build, name, *shape) for name in [OURS, *peers]}
            described = f"{tokens} tokens x {width}, top {top_k} of {experts}"
            yield Case(
                op, size, described + (f", FFN {ffn}" if build in (mlp, block) else ""), contenders, **floor
            )
