"""Which position axis drives each rotary frequency, and the checks that both rotary ops make."""

from collections.abc import Sequence

from torch import Tensor

from primus_kernels._runtime.checks import FP32, INTEGERS, check_dtype, check_shape, check_tensor


def check_frequencies(
    op: str, inv_freq: Tensor, head_dim: int, sections: Sequence[int] | None, interleaved: bool
) -> list[int]:
    """Count the frequencies on the time, height and width axes. Plain RoPE has them all on the first."""
    check_tensor(op, "inv_freq", inv_freq, ["rotary_dim / 2"], FP32)
    half = inv_freq.shape[0]
    if not 0 < 2 * half <= head_dim:
        raise ValueError(f"{op}: {half} frequencies rotate {2 * half} values, but a head has {head_dim}")
    if inv_freq.requires_grad:
        raise ValueError(f"{op}: inv_freq gets no gradient, so it must not require one")
    if sections is None:
        if interleaved:
            raise ValueError(f"{op}: interleaved=True orders the three axes of mRoPE, so it needs sections")
        return [half, 0, 0]
    if len(sections) != 3 or min(sections) < 0 or sum(sections) != half:
        raise ValueError(f"{op}: sections must be three counts that add up to {half}, not {list(sections)}")
    return list(sections)


def expand_positions(op: str, positions: Tensor, tokens: Sequence[int], three_axes: bool) -> Tensor:
    """Check `positions` against `tokens`, (batch, length) or (total,), and view it as [3, *tokens]."""
    check_dtype(op, "positions", positions, INTEGERS)
    expected = [3, *tokens] if three_axes else list(tokens)
    if len(tokens) == 2 and positions.dim() == len(expected) and positions.shape[-2] == 1:
        expected[-2] = 1  # one row serves the whole batch
    check_shape(op, "positions" if three_axes else "positions, without sections,", positions, expected)
    return positions.expand(3, *tokens)
