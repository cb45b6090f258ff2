"""Every change that the adapter makes to TorchTitan or torch, as data. The replacements are beside this file.

The rest goes through its hooks: a train spec, a model converter and a subclass of its `Trainer`.
"""

from primus_core.backend import Patch, Replace, Request

_ENGINE = "==0.2.2"
_HERE = "primus_titan.patches.replacements"
_STAGE = "torch.distributed.pipelining.stage:_PipelineStageBase"


def _on_gpu(request: Request) -> str | None:
    return None if request.machine.device == "cpu" else "this run is on a GPU"


def _not_zbv(request: Request) -> str | None:
    return None if request.experiment.parallel.schedule == "zbv" else "parallel.schedule is not zbv"


def _no_stock_router(request: Request) -> str | None:
    used = request.experiment.model.moe and request.experiment.train.kernels == "stock"
    return None if used else "this run does not use TorchTitan's router"


PATCHES = (
    Patch(
        "cpu_device",
        "runs TorchTitan's own code on the CPU, where it would assume CUDA",
        [
            Replace("torchtitan.tools.utils:device_type", f"{_HERE}:cpu_type"),
            Replace("torchtitan.tools.utils:device_module", f"{_HERE}:cpu_module"),
            Replace("torchtitan.distributed.parallel_dims:device_type", f"{_HERE}:cpu_type"),
            Replace("torchtitan.distributed.utils:device_module", f"{_HERE}:cpu_module"),
        ],
        _ENGINE,
        skip=_on_gpu,
        required=True,
    ),
    Patch(
        "cpu_dispatch",
        "TorchTitan orders the tokens that it sends to experts with a Triton kernel, and has a CPU form of it",
        [Replace("torchtitan.models.moe.utils:generate_permute_indices", f"{_HERE}:cpu_form")],
        _ENGINE,
        skip=lambda request: (
            _on_gpu(request) or (None if request.experiment.parallel.expert > 1 else "parallel.expert is 1")
        ),
        required=True,
    ),
    Patch(
        "cpu_histogram",
        "TorchTitan's router counts integers with torch.histc, which takes only floats on a CPU",
        [Replace("torch:histc", f"{_HERE}:through_floats")],
        _ENGINE,
        skip=lambda request: _on_gpu(request) or _no_stock_router(request),
        required=True,
    ),
    Patch(
        "cpu_embedding",
        "on a CPU, torch adds up the gradients of a token's occurrences in bf16, where on a GPU it takes fp32",
        [Replace("torch.nn.functional:embedding", f"{_HERE}:fp32_table")],
        _ENGINE,
        skip=lambda request: (
            _on_gpu(request) or ("this run computes in fp32" if request.precision == "fp32" else None)
        ),
        required=True,
    ),
    Patch(
        "cpu_pipeline",
        "a V-shaped pipeline would warm up NCCL by sending from a rank to itself, which gloo cannot",
        [Replace(f"{_STAGE}._get_init_p2p_neighbors_ops", f"{_HERE}:no_transfers")],
        _ENGINE,
        skip=lambda request: _on_gpu(request) or _not_zbv(request),
        required=True,
    ),
    Patch(
        "zbv_evaluation",
        "in evaluation, PyTorch would hand gradients that do not exist between two stages on one rank",
        [
            Replace(f"{_STAGE}.get_local_bwd_output", f"{_HERE}:only_in_training"),
            Replace(f"{_STAGE}.set_local_bwd_input", f"{_HERE}:only_in_training"),
        ],
        _ENGINE,
        skip=_not_zbv,
        required=True,
    ),
    Patch(
        "no_final_sleep",
        "rank 0 would sleep for two seconds at the end, where the ranks now meet at a barrier",
        [Replace("torchtitan.train:time", f"{_HERE}:sleepless")],
        _ENGINE,
    ),
)
