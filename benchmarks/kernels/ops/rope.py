"""The peers are handed their cosine and sine tables, which a model builds once for all its layers."""

from functools import partial

import torch
from timing import OURS, Case, randn

from primus_kernels import rope, split_qkv_rope

# Batch, length, query heads, key heads, head size, sections.
SHAPES = {
    "target": (4, 8192, 28, 4, 128, [16, 24, 24]),
    "small": (1, 2048, 12, 2, 128, [16, 24, 24]),
    "awkward": (3, 9001, 18, 3, 96, [16, 16, 16]),
}
QKV_SHAPES = {"target": (4, 4096, 32, 8, 64), "small": (1, 2048, 9, 3, 64), "awkward": (3, 5001, 18, 3, 96)}


def frequencies(dim):
    return 1e6 ** -(torch.arange(0, dim, 2, device="cuda") / dim)


def tables(positions, inv_freq):
    angles = (positions[..., None] * inv_freq).tile(2)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def rotate(q, k, cos, sin):
    halves = [x.chunk(2, -1) for x in (q, k)]
    return [x * cos + torch.cat([-b, a], -1) * sin for x, (a, b) in zip((q, k), halves, strict=True)]


def mrope(name, batch, length, q_heads, k_heads, dim, sections):
    q, k = (
        randn(batch, length, n, dim).detach().transpose(1, 2).requires_grad_() for n in (q_heads, k_heads)
    )
    positions, inv_freq = torch.randint(length, (3, batch, length), device="cuda"), frequencies(dim)
    if name == OURS:
        return partial(rope, layout="bhsd", sections=sections), [q, k, positions, inv_freq]
    if name == "Liger":
        from liger_kernel.transformers.functional import liger_qwen2vl_mrope

        return liger_qwen2vl_mrope, [q, k, *tables(positions, inv_freq), sections]
    cos, sin = (
        torch.cat([part[i % 3] for i, part in enumerate(table.split(sections * 2, -1))], -1)[:, None]
        for table in tables(positions, inv_freq)
    )
    return torch.compile(rotate) if name == "compiled" else rotate, [q, k, cos, sin]


def split(name, batch, length, q_heads, k_heads, dim):
    qkv = randn(length, batch, (q_heads + 2 * k_heads) * dim)
    positions, inv_freq = torch.arange(length, device="cuda").expand(batch, -1), frequencies(dim)
    if name == OURS:
        return partial(split_qkv_rope, num_heads=q_heads, num_kv_heads=k_heads), [qkv, positions, inv_freq]

    def eager(qkv, cos, sin):
        q, k, v = qkv.view(length, batch, k_heads, -1).split([q_heads // k_heads * dim, dim, dim], -1)
        return *rotate(q.reshape(length, batch, q_heads, dim), k, cos, sin), v

    inputs = [qkv, *tables(positions[0, :, None, None], inv_freq)]
    return torch.compile(eager) if name == "compiled" else eager, inputs


def cases():
    for op, build, shapes, peers, parts in [
        ("mRoPE", mrope, SHAPES, ["Liger", "compiled", "eager"], 1),
        ("QKV split + RoPE", split, QKV_SHAPES, ["compiled", "eager"], 2),
    ]:
        for size, shape in shapes.items():
            batch, length, q_heads, k_heads, dim = shape[:5]
            moved = 2 * batch * length * (q_heads + parts * k_heads) * dim * 2
            contenders = {name: partial(build, name, *shape) for name in [OURS, *peers]}
            described = f"{batch * length} tokens, {q_heads} + {k_heads} heads x {dim}"
            yield Case(op, size, described, contenders, bytes=(moved, moved))
