"""What `parallel.copy_engine_gather` asks of a run, on either PyTorch backend."""

import os

from primus_core.plan import Request

_KEY = "parallel.copy_engine_gather"


def check_copy_engine(request: Request) -> list[str]:
    """Returns notes."""
    experiment, parallel, launch = request.experiment, request.experiment.parallel, request.experiment.launch
    if not parallel.copy_engine_gather:
        amd = (os.environ | experiment.env).get("ENABLE_SDMA_ALLGATHER") == "1"
        return [f"ENABLE_SDMA_ALLGATHER has no effect here. Set {_KEY}"] if amd else []
    if why := no_copy_engine(request):
        return [f"{_KEY} has no effect, because {why}"]
    spanned = parallel.tensor * parallel.context * (parallel.shard_ranks or request.layout.data_parallel)
    if (each := request.layout.world_size // launch.nodes) % spanned:
        raise experiment.error(
            f"a copy engine reaches only its own node's {each} GPUs, and one copy of the weights is split over "
            f"{spanned}. Lower parallel.shard_ranks, or leave this key out.",
            _KEY,
        )
    return []


def no_copy_engine(request: Request) -> str | None:
    """Why the weights are not gathered that way, or None."""
    experiment, parallel = request.experiment, request.experiment.parallel
    ranks = parallel.context * (parallel.shard_ranks or request.layout.data_parallel)
    reasons = {
        f"{_KEY} is off": not parallel.copy_engine_gather,
        "this run is on the CPU": request.machine.device == "cpu",
        "only one rank runs": experiment.launch.only_rank is not None,
        "no weights are gathered": ranks == 1
        or parallel.shard == "none"
        or experiment.optimizer.name == "muon",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
