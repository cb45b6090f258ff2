import torch
import torch.distributed as dist
from torch import Tensor

from primus_kernels._cross_entropy.chunks import _aligned_parts, _chunk_sizes, _hidden_gradient
from primus_kernels._cross_entropy.op import _cap, _check
from primus_kernels._kl_divergence import kernel, reference
from primus_kernels._runtime.checks import check_same_device, check_tensor
from primus_kernels._runtime.chips import cdiv, chip_of, next_power_of_2
from primus_kernels._runtime.dispatch import Impl, use_triton
from primus_kernels._runtime.library import define_op
from primus_kernels._weight_grad.op import add_matmul

_IGNORED = -100
_CHUNK_BYTES = 600 * 2**20  # for each model's logits
_MOST_ROWS = 2**15  # a grid's second axis ends at 65,535
# Logits in a tile, and in each thread.
_SETTINGS = {"default": (4096, 16), "interpreter": (512, 16)}


def linear_kl_divergence_into(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor,
    weight_grad: Tensor | None,
    *,
    temperature: float = 1.0,
    label_weight: float = 0.0,
    hidden_grad: bool = False,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    vocab_size: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    impl: Impl = "auto",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss of distillation with its gradients, holding at most 600 MiB of each model's logits.

    The loss is `(1 - label_weight) * temperature**2 * KL + label_weight * CE`, summed over the tokens whose
    target is not -100. KL is `KL(teacher || student)` with both logits divided by `temperature`, and CE is the
    student's plain cross-entropy. It builds no autograd graph.

    Args:
        teacher_hidden: [..., teacher width], for the same tokens as `hidden`.
        teacher_weight: [rows, teacher width], for the same tokens as `weight`. It need not have the padding.
        teacher_softcap: as `softcap`, for the teacher's logits.
        hidden, weight, target, weight_grad, hidden_grad, softcap, vocab_size, group: as for
            `linear_cross_entropy_into`.

    Returns:
        The fp32 sums of KL and of CE, and the loss's gradient for `hidden` (None unless asked for).
    """
    op = "linear_kl_divergence_into"
    vocab_size = _check(op, hidden, weight, target, _IGNORED, weight_grad, vocab_size, group)
    check_tensor(op, "teacher_hidden", teacher_hidden, [*hidden.shape[:-1], "width"], (hidden.dtype,))
    check_tensor(op, "teacher_weight", teacher_weight, ["rows", teacher_hidden.shape[-1]], (hidden.dtype,))
    check_same_device(op, hidden=hidden, teacher_hidden=teacher_hidden, teacher_weight=teacher_weight)
    if len(teacher_weight) < (valid := _own_ids(len(weight), vocab_size, group)[1]):
        raise ValueError(f"{op}: teacher_weight needs {valid} rows, and has {len(teacher_weight)}")
    if not (temperature > 0 and 0 <= label_weight <= 1):
        raise ValueError(
            f"{op}: temperature must be above 0 and label_weight from 0 to 1, not {temperature} and {label_weight}"
        )
    for_hidden = hidden_grad or weight_grad is not None
    with torch.no_grad():
        rows, teacher_rows = (each.reshape(-1, each.shape[-1]) for each in (hidden, teacher_hidden))
        operands = rows, weight, teacher_rows, teacher_weight, target.reshape(-1).contiguous(), weight_grad
        options = (
            for_hidden,
            float(temperature),
            float(label_weight),
            vocab_size,
            [_cap(op, softcap), _cap(op, teacher_softcap)],
            use_triton(op, impl, hidden),
        )
        # A custom op cannot take a process group.
        sums, dhidden = _into(*operands, *options) if group is None else _walk(*operands, *options, group)
        return sums[0], sums[1], dhidden.view(hidden.shape) if for_hidden else None


def _own_ids(rows: int, vocab_size: int, group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """This rank's first token, and how many of its rows are not padding."""
    first_id = 0 if group is None else dist.get_rank(group) * rows
    return first_id, min(max(vocab_size - first_id, 0), rows)


def _walk(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, target: Tensor,
    weight_grad: Tensor | None, for_hidden: bool, temperature: float, label_weight: float, vocab_size: int,
    caps: list[float], triton: bool, group: "dist.ProcessGroup | None",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    first_id, valid = _own_ids(len(weight), vocab_size, group)
    stride = cdiv(len(weight), 64) * 64
    sizes = _chunk_sizes(len(hidden), min(max(_CHUNK_BYTES // (stride * hidden.itemsize), 1), _MOST_ROWS))
    buffers = hidden.new_empty(2, max(sizes, default=0), stride)
    statistics = hidden.new_empty(len(hidden), 5, dtype=torch.float32)
    dhidden, start = hidden.new_empty(hidden.shape if for_hidden else 0), 0
    measure = _launch_statistics if triton else reference.kl_statistics
    differentiate = _launch_gradient if triton else reference.kl_gradient
    for size in sizes:
        chunk, (student, teacher) = slice(start, start + size), buffers[:, :size]
        for part in _aligned_parts(valid) if valid else ():
            torch.mm(hidden[chunk], weight[part].t(), out=student[:, part])
            torch.mm(teacher_hidden[chunk], teacher_weight[part].t(), out=teacher[:, part])
        arguments = student, teacher, target[chunk], statistics[chunk], first_id, valid, caps, temperature
        measure(*arguments)
        if group is not None:
            _combine_ranks(statistics[chunk], group)
        if for_hidden:
            differentiate(*arguments, (1 - label_weight) * temperature, label_weight)
            _hidden_gradient(dhidden[chunk], student, weight, None, 1.0)
        if weight_grad is not None:
            for part in _aligned_parts(len(weight)):
                add_matmul(weight_grad[part], student[:, part].t(), hidden[chunk])
        start += size
    tempered, teachers, plain, gap, picked = statistics.T
    losses = torch.stack([gap - teachers + tempered, plain - picked])
    losses = torch.where((target >= 0) & (target < vocab_size), losses, torch.nan)
    return torch.where(target == _IGNORED, 0.0, losses).sum(1), dhidden


def _combine_ranks(statistics: Tensor, group: "dist.ProcessGroup") -> None:
    """Turn each rank's statistics into the whole vocabulary's, with one collective."""
    ranks = statistics.new_empty(dist.get_world_size(group), *statistics.shape)
    dist.all_gather_into_tensor(ranks.view(-1), statistics.view(-1), group=group)
    statistics[:, :3] = ranks[..., :3].logsumexp(0)
    statistics[:, 3] = (ranks[..., 1].softmax(0) * ranks[..., 3]).sum(0)
    statistics[:, 4] = ranks[..., 4].sum(0)


def _tiling(logits: Tensor) -> tuple[int, int]:
    """Logits in a tile, and its warps."""
    chip = chip_of(logits)
    tile, per_thread = chip.select(_SETTINGS)
    block = min(next_power_of_2(logits.shape[1]), tile)
    return block, chip.warps(block, per_thread)


def _launch_statistics(
    student: Tensor, teacher: Tensor, target: Tensor, statistics: Tensor, first_id: int, valid: int,
    caps: list[float], temperature: float,
) -> None:  # fmt: skip
    (rows, stride), (block, warps), run = student.shape, _tiling(student), 16 // student.itemsize
    kernel.kl_statistics[(rows,)](
        student, teacher, target, statistics, first_id, 1 / temperature, stride, valid, *caps, temperature != 1,
        block // run, run, num_warps=warps,
    )  # fmt: skip


def _launch_gradient(
    student: Tensor, teacher: Tensor, target: Tensor, statistics: Tensor, first_id: int, valid: int,
    caps: list[float], temperature: float, soft: float, hard: float,
) -> None:  # fmt: skip
    (rows, stride), (block, warps) = student.shape, _tiling(student)
    kernel.kl_gradient[(cdiv(stride, block), rows)](
        student, teacher, target, statistics, first_id, 1 / temperature, soft, hard, stride, valid, *caps,
        hard != 0, block, num_warps=warps,
    )  # fmt: skip


def _launch(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, target: Tensor,
    weight_grad: Tensor | None, for_hidden: bool, temperature: float, label_weight: float, vocab_size: int,
    caps: list[float], triton: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    operands = hidden, weight, teacher_hidden, teacher_weight, target, weight_grad
    return _walk(*operands, for_hidden, temperature, label_weight, vocab_size, caps, triton, None)


_into = define_op(
    "linear_kl_divergence_into",
    _launch,
    lambda hidden, *rest: (
        hidden.new_empty(2, dtype=torch.float32),
        hidden.new_empty(hidden.shape if rest[5] else 0),
    ),
    mutates=["weight_grad"],
)
