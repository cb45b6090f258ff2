"""The layouts that the shared PyTorch layers cannot run, on either engine."""

from primus_core.backends.features import check_features
from primus_core.config.experiment import Experiment
from primus_core.config.layout import require_divisor

RECURRENT = frozenset({"DeltaNet", "Mamba"})


def check_layer_layout(experiment: Experiment) -> None:
    model, parallel, data = experiment.model, experiment.parallel, experiment.data
    if parallel.tensor > 1:
        check_features(experiment, "cannot be split this way", "parallel.tensor", lacks=RECURRENT)
        shared = model.moe.shared_ffn_hidden_size if model.moe else 0
        require_divisor(experiment, "parallel.tensor", parallel.tensor, shared, "the shared expert's width")
    if parallel.context == 1:
        return
    chunks = {"Attention.chunk"} if (model.window or 0) < data.seq_length else set()
    check_features(experiment, "cannot be split this way", "parallel.context", lacks=RECURRENT | chunks)
    if data.seq_length % (pieces := 2 * parallel.context):
        problem = f"each row is cut into {pieces} pieces, so data.seq_length must be a multiple of that"
        raise experiment.error(problem, "parallel.context")
    experiment.require_unpacked("parallel.context")
