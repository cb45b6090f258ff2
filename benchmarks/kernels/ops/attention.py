from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from timing import OURS, Case, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from primus_kernels import attention


@dataclass(frozen=True)
class Shape:
    batch: int
    lengths: tuple[int, ...]  # of the sequences in a row
    heads: int
    key_heads: int
    dim: int
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    value_dim: int | None = None

    def __str__(self):
        parts = [
            f"{self.batch} x {sum(self.lengths)} tokens, {self.heads}/{self.key_heads} heads x {self.dim}"
        ]
        parts += [f"{len(self.lengths)} sequences"] * (len(self.lengths) > 1) + ["sinks"] * self.sinks
        parts += [
            f"{name} {value}" for name in ("value_dim", "window", "softcap") if (value := getattr(self, name))
        ]
        return ", ".join(parts)

    def inputs(self):
        heads = (
            (self.heads, self.dim),
            (self.key_heads, self.dim),
            (self.key_heads, self.value_dim or self.dim),
        )
        qkv = [randn(self.batch, sum(self.lengths), *each) for each in heads]
        return qkv + [randn(self.heads)] * self.sinks


DOCUMENTS = (4096, 311, 2500, 1285, 57, 3943, 96, 4096)
SHAPES = [
    ("windowed attention", "target", Shape(2, (8192,), 64, 8, 64, window=128, sinks=True)),
    ("windowed attention", "small", Shape(1, (1024,), 64, 8, 64, window=128, sinks=True)),
    ("windowed attention", "awkward", Shape(1, (5003, 77, 9001), 30, 6, 96, window=1000, softcap=50.0)),
    ("soft-capped attention", "target", Shape(2, (4096,), 48, 8, 128, softcap=30.0)),
    ("packed attention", "target", Shape(1, DOCUMENTS, 32, 8, 64)),
    ("packed attention", "awkward", Shape(1, (5003, 77, 901, 2222), 28, 4, 128)),
    ("packed attention, wide heads", "target", Shape(1, DOCUMENTS, 16, 2, 256)),
    ("packed attention, MLA", "target", Shape(1, DOCUMENTS, 32, 32, 192, value_dim=128)),
    ("plain causal attention", "target", Shape(4, (4096,), 32, 8, 128)),
    ("plain causal attention", "small", Shape(1, (1024,), 9, 3, 64)),
    ("plain causal attention", "awkward", Shape(3, (5003,), 28, 4, 96)),
    ("plain causal attention, narrow heads", "target", Shape(4, (4096,), 32, 8, 64)),
    ("plain causal attention, wide heads", "target", Shape(4, (4096,), 16, 2, 256)),
    ("plain causal attention, MLA", "target", Shape(4, (4096,), 32, 32, 192, value_dim=128)),
]


def ours(shape):
    offsets = torch.tensor([0, *accumulate(shape.lengths)], device="cuda", dtype=torch.int32)
    packing = {"cu_seqlens": offsets, "max_seqlen": max(shape.lengths)} if len(shape.lengths) > 1 else {}
    function = partial(attention, window=shape.window, softcap=shape.softcap, **packing)
    return lambda q, k, v, sinks=None: function(q, k, v, sinks=sinks), shape.inputs()


def flex(shape):
    """Its block mask is built beforehand and not timed."""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    ids = torch.repeat_interleave(torch.tensor(shape.lengths, device="cuda")).int()

    def visible(batch, head, query, key):
        mask = query >= key
        if shape.window:
            mask = mask & (query - key < shape.window)
        return mask & (ids[query] == ids[key]) if len(shape.lengths) > 1 else mask

    def capped(score, *_):
        return shape.softcap * torch.tanh(score / shape.softcap)

    mask = create_block_mask(visible, None, None, len(ids), len(ids), "cuda")

    def function(q, k, v, sinks=None):
        out, aux = flex_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), capped if shape.softcap else None, mask,
            enable_gqa=True, return_aux=AuxRequest(lse=shape.sinks),
        )  # fmt: skip
        if shape.sinks:
            out = (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)
        return out.transpose(1, 2)

    return torch.compile(function, dynamic=False), shape.inputs()


def sdpa(shape, backend):
    def function(*qkv):
        with sdpa_kernel(backend):
            q, k, v = (x.transpose(1, 2) for x in qkv)
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    return function, shape.inputs()


def varlen(shape):
    from torch.nn.attention.varlen import varlen_attn

    offsets = torch.tensor([0, *accumulate(shape.lengths)], device="cuda", dtype=torch.int32)
    spans = offsets, offsets, max(shape.lengths), max(shape.lengths)
    gqa = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    function = partial(varlen_attn, window_size=(-1, 0), **gqa)
    return lambda *qkv: function(*(x.squeeze(0) for x in qkv), *spans)[None], shape.inputs()


def cases():
    for op, size, shape in SHAPES:
        contenders = {OURS: partial(ours, shape), "flex attention": partial(flex, shape)}
        if op.startswith("packed"):
            contenders["FlashAttention 2"] = partial(varlen, shape)
        if op.startswith("plain"):
            contenders["SDPA, cuDNN"] = partial(sdpa, shape, SDPBackend.CUDNN_ATTENTION)
            contenders["SDPA, flash"] = partial(sdpa, shape, SDPBackend.FLASH_ATTENTION)
        pairs = sum(min(t + 1, shape.window or length) for length in shape.lengths for t in range(length))
        dims = shape.dim + (shape.value_dim or shape.dim)
        flops = 2 * shape.batch * shape.heads * dims * pairs
        moved = 2 * shape.batch * sum(shape.lengths) * (shape.heads + shape.key_heads) * dims
        yield Case(op, size, str(shape), contenders, bytes=(moved, 2 * moved), flops=(flops, 2.5 * flops))
