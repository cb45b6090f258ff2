"""The mixture of experts, and the choice of its grouped GEMM."""

import re
from typing import Any

from primus_core.backend import Experiment, Machine, Request, require_divisor
from primus_maxtext.config.refused import EXPERTS

_HOPPER = re.compile(r"\bG?H(100|200|800|20)\b")
_TILE = 64


def experts(request: Request) -> dict[str, Any]:
    experiment, own = request.experiment, request.experiment.native
    model, moe = experiment.model, experiment.model.moe
    if not moe:
        for key in own.keys() & {*EXPERTS, "moe_mlpwi_0", "moe_mlpwi_1", "moe_mlpwo"}:
            raise experiment.error(
                "this model has no experts, so this would have no effect", f"maxtext.{key}"
            )
        return {}
    _check_switches(request)
    if moe.balance_loss and experiment.data.mask_eos:
        raise experiment.error(
            "with masked tokens, MaxText's balance loss depends on the micro-batch size. "
            "Set model.moe.balance_loss to 0, or use the megatron backend.",
            "data.mask_eos",
        )
    tensor, width = experiment.parallel.tensor, moe.ffn_hidden_size
    require_divisor(experiment, "parallel.tensor", tensor, width, "an expert's width")
    # MaxText gives Gemma 4's shared expert the width of a dense layer.
    unused = moe.shared_ffn_hidden_size if moe.branch_norms else width
    return {
        "num_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
        "base_moe_mlp_dim": width,
        # Where no layer is dense, MaxText wants the two widths equal.
        "base_mlp_dim": model.ffn_hidden_size if moe.dense_layers or moe.every > 1 else unused,
        "float32_gate_logits": True,
        "unquantized_modules": ["routed_experts"],
        # A patch has MaxText sum the layers' losses, where it would take their mean.
        "load_balance_loss_weight": moe.balance_loss,
        "megablox": False,
        "use_tokamax_gmm": grouped_gemm(experiment, request.machine, request.precision)[0] == "tokamax",
        # XLA has no ragged all-to-all for CPUs.
        "use_ring_of_experts": _shared_out(experiment) and request.machine.device == "cpu",
    }


def grouped_gemm(experiment: Experiment, machine: Machine, precision: str) -> tuple[str, str]:
    """The implementation, and the reason for it."""
    own = experiment.native
    if own.get("capacity_factor", -1) > 0:
        return "dense", "maxtext.capacity_factor limits each expert's tokens, and drops the rest"
    if not own.get("sparse_matmul", True):
        return "dense", "maxtext.sparse_matmul is off, so every expert sees every token"
    if own.get("use_tokamax_gmm"):
        return "tokamax", "maxtext.use_tokamax_gmm asks for it"
    if experiment.train.kernels == "stock":
        return "ragged_dot", "train.kernels is stock"
    if reason := _why_no_tokamax(experiment, machine, precision):
        return "tiles", reason
    return "tokamax", "its Mosaic kernel is the fastest that fits"


def _why_no_tokamax(experiment: Experiment, machine: Machine, precision: str) -> str | None:
    model = experiment.model
    assert model.moe
    widths = model.hidden_size, model.moe.ffn_hidden_size // experiment.parallel.tensor
    reasons = {
        "maxtext.use_tokamax_gmm is off": "use_tokamax_gmm" in experiment.native,
        "Tokamax's kernel needs an NVIDIA GPU": machine.vendor != "nvidia",
        "Tokamax's kernel has been checked only on Hopper GPUs": not _HOPPER.search(machine.name),
        "Tokamax's kernel needs bf16": precision != "bf16" or experiment.native.get("quantization"),
        "Tokamax's kernel is untested with parallel.expert": experiment.parallel.expert > 1,
        f"Tokamax's kernel takes widths in tiles of {_TILE}": any(width % _TILE for width in widths),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _shared_out(experiment: Experiment) -> bool:
    return experiment.parallel.expert > 1 and experiment.native.get("sparse_matmul", True)


def _check_switches(request: Request) -> None:
    experiment, own = request.experiment, request.experiment.native
    tokamax, ring = own.get("use_tokamax_gmm"), own.get("use_ring_of_experts")
    clashes = (
        ("megablox", own.get("megablox"), "this is a TPU kernel, which other devices only interpret"),
        (
            "capacity_factor",
            own.get("capacity_factor", -1) > 0 and own.get("sparse_matmul", True),
            "only `sparse_matmul: false` drops tokens",
        ),
        ("use_tokamax_gmm", tokamax and not own.get("sparse_matmul", True), "this needs sparse_matmul"),
        ("use_tokamax_gmm", tokamax and request.machine.vendor != "nvidia", "this needs an NVIDIA GPU"),
        ("use_tokamax_gmm", tokamax and request.precision != "bf16", "this needs train.precision bf16"),
        ("use_tokamax_gmm", tokamax and own.get("quantization"), "this excludes quantization"),
        (
            "use_ring_of_experts",
            ring and not _shared_out(experiment),
            "this needs parallel.expert above 1, and sparse_matmul",
        ),
        (
            "use_ring_of_experts",
            ring is False and _shared_out(experiment) and request.machine.device == "cpu",
            "XLA has no ragged all-to-all for CPUs",
        ),
    )
    for key, clash, problem in clashes:
        if clash:
            raise experiment.error(problem, f"maxtext.{key}")
