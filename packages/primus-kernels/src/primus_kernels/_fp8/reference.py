import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from primus_kernels._fp8.formats import Format


def values(x: Tensor, upstream: Tensor | None, activate: bool) -> Tensor:
    """In fp32: `x`, its SwiGLU, or with `upstream` the gradient of that."""
    if not activate:
        return x.float()
    gate, up = x.float().chunk(2, -1)
    if upstream is None:
        return silu(gate) * up
    s, dy = gate.sigmoid(), upstream.float()
    return torch.cat([dy * up * s * (1 + gate * (1 - s)), dy * gate * s], -1)


def cast(x: Tensor, form: Format) -> tuple[Tensor, Tensor, Tensor]:
    """The rounded tensor, its transpose padded to a multiple of 16 columns, and its scale."""
    peak = x.abs().max()
    needed = (peak.view(torch.int32) >> 23 & 255) - 126 - form.top
    power = ((needed + form.step - 1) // form.step * form.step).clamp(-120, 120)
    scale = ((127 + power) << 23).view(torch.float32)
    rows = (x / scale).to(form.dtype).view(torch.uint8).contiguous()
    columns = pad(rows.t(), (0, -len(x) % 16)).contiguous()
    return rows, columns, torch.where(peak.isfinite(), scale, torch.nan)
