"""Every change that the backend makes to TorchTitan or torch, as data. The replacements are beside this file.

The rest goes through its hooks: a train spec and a subclass of its `Trainer`.
"""

from collections.abc import Callable

from primus_core.backend import Patch, Replace, Request

_ENGINE = "==0.2.2"
_HERE = "primus_titan.patches.replacements"
_STAGE = "torch.distributed.pipelining.stage:_PipelineStageBase"


def _not_zbv(request: Request) -> str | None:
    return None if request.experiment.parallel.schedule == "zbv" else "parallel.schedule is not zbv"


def _one_backward(request: Request) -> str | None:
    twice = request.experiment.parallel.schedule != "1f1b" and request.experiment.train.kernels == "stock"
    return None if twice else "this run goes backward once"


def _no_stock_router(request: Request) -> str | None:
    used = request.experiment.model.moe and request.experiment.train.kernels == "stock"
    return None if used else "this run does not use TorchTitan's router"


def _for_cpus(
    name: str, reason: str, targets: dict[str, str], skip: Callable[[Request], str | None] = lambda _: None
) -> Patch:
    def skip_here(request: Request) -> str | None:
        return skip(request) if request.machine.device == "cpu" else "this run is on a GPU"

    replaces = [Replace(target, f"{_HERE}:{make}") for target, make in targets.items()]
    return Patch(name, reason, replaces, _ENGINE, skip=skip_here, required=True)


PATCHES = (
    _for_cpus(
        "cpu_device",
        "runs TorchTitan's own code on the CPU, where it would assume CUDA",
        {
            "torchtitan.tools.utils:device_type": "cpu_type",
            "torchtitan.tools.utils:device_module": "cpu_module",
            "torchtitan.distributed.parallel_dims:device_type": "cpu_type",
            "torchtitan.distributed.utils:device_module": "cpu_module",
        },
    ),
    _for_cpus(
        "cpu_dispatch",
        "TorchTitan orders the tokens that it sends to experts with a Triton kernel, and has a CPU form of it",
        {"torchtitan.models.moe.utils:generate_permute_indices": "cpu_form"},
        lambda request: (
            _no_stock_router(request) if request.experiment.parallel.expert > 1 else "parallel.expert is 1"
        ),
    ),
    _for_cpus(
        "cpu_histogram",
        "TorchTitan's router counts integers with torch.histc, which takes only floats on a CPU",
        {"torch:histc": "through_floats"},
        _no_stock_router,
    ),
    _for_cpus(
        "cpu_embedding",
        "on a CPU, torch adds up the gradients of a token's occurrences in bf16, where on a GPU it takes fp32",
        {"torch.nn.functional:embedding": "fp32_table"},
        lambda request: "this run computes in fp32" if request.precision == "fp32" else None,
    ),
    _for_cpus(
        "cpu_pipeline",
        "a V-shaped pipeline would warm up NCCL by sending from a rank to itself, which gloo cannot",
        {f"{_STAGE}._get_init_p2p_neighbors_ops": "no_transfers"},
        _not_zbv,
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
        "split_backward",
        "between its two passes, a zero-bubble schedule would free the node of a kernel that ends a stage",
        [Replace("torch.distributed.pipelining.stage:stage_backward_input", f"{_HERE}:keeping_graph")],
        _ENGINE,
        skip=_one_backward,
        required=True,
    ),
    Patch(
        "skip_spikes",
        "drops the gradients of a step whose norm is a spike, which the trainer finds with no hook before the update",
        [Replace("torchtitan.distributed.utils:clip_grad_norm_", f"{_HERE}:dropping_spikes")],
        _ENGINE,
        skip=lambda request: (
            None if request.experiment.optimizer.skip_spikes else "optimizer.skip_spikes is off"
        ),
        required=True,
    ),
    Patch(
        "empty_norm",
        "for a stage with no adapter, torch would make the gradient norm on the CPU, where NCCL cannot sum it",
        [Replace("torch.nn.utils:get_total_norm", f"{_HERE}:zero_on_device")],
        _ENGINE,
        skip=lambda request: (
            None
            if request.experiment.lora and request.experiment.parallel.pipeline > 1
            else "every rank trains weights"
        ),
        required=True,
    ),
    Patch(
        "no_final_sleep",
        "rank 0 would sleep for two seconds at the end, where the ranks now meet at a barrier",
        [Replace("torchtitan.train:time", f"{_HERE}:sleepless")],
        _ENGINE,
    ),
)
