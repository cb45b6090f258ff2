from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from primus_kernels._rope import kernel, reference
from primus_kernels._rope.frequencies import check_frequencies, expand_positions
from primus_kernels._rope.launch import rotary_arguments
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    *,
    layout: Literal["bshd", "sbhd", "bhsd", "thd"] = "bshd",
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
    impl: Impl = "auto",
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` by the fp32 angles `positions * inv_freq`, pairing values as in transformers.

    Args:
        q, k: in `layout`, with any strides: batch, sequence, heads and head size, or `t` for packed tokens.
        positions: integers, [batch or 1, sequence] in every layout but "thd", where they are [tokens].
            With `sections` they have a leading axis of 3, for time, height and width.
        inv_freq: fp32 [rotary_dim / 2]. Values of a head past `rotary_dim` pass through.
        sections: for mRoPE, how many frequencies follow each axis (transformers' `mrope_section`).
        interleaved: the axes take turns along the frequencies (Qwen3-VL, Qwen3.5) rather than taking one
            run each (Qwen2-VL).
    """
    if layout not in ("bshd", "sbhd", "bhsd", "thd"):
        raise ValueError(f"rope: layout must be 'bshd', 'sbhd', 'bhsd' or 'thd', not {layout!r}")
    check_tensor("rope", "q", q, list(layout))
    check_tensor(
        "rope", "k", k, [name if name == "h" else q.shape[i] for i, name in enumerate(layout)], (q.dtype,)
    )
    check_same_device("rope", q=q, k=k, positions=positions, inv_freq=inv_freq)
    counts = check_frequencies("rope", inv_freq, q.shape[-1], sections, interleaved)
    tokens = [q.shape[layout.index(name)] for name in ("t" if layout == "thd" else "bs")]
    positions = expand_positions("rope", positions, tokens, sections is not None)

    # From here on the token axes come first, in the order in which they will lie in the output.
    if layout == "thd":
        q, k, positions = q[None], k[None], positions[:, None]
    elif layout == "bhsd":
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    elif layout == "sbhd":
        positions = positions.transpose(1, 2)
    if use_triton("rope", impl, q):
        q, k = _rope(q, k, positions, inv_freq, counts, interleaved, False)
    else:
        angle = reference.angles(positions, inv_freq, counts, interleaved)
        q, k = reference.rotate(q, angle), reference.rotate(k, angle)
    if layout == "thd":
        return q.squeeze(0), k.squeeze(0)
    return (q.transpose(1, 2), k.transpose(1, 2)) if layout == "bhsd" else (q, k)


def _outputs(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _launch(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    sections: Sequence[int],
    interleaved: bool,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(q, k)
    arguments = rotary_arguments(q, k, positions, inv_freq, sections, interleaved)
    kernel.rope[(q.shape[0] * q.shape[1],)](q, k, *outputs, q.stride(), k.stride(), inverse, **arguments)
    return outputs


def _backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    positions, inv_freq = ctx.saved_tensors
    sections, interleaved, inverse = ctx.options
    return *_rope(dq, dk, positions, inv_freq, sections, interleaved, not inverse), *[None] * 5


_rope = define_op("rope", _launch, _outputs, backward=_backward, saves=slice(2, 4))
