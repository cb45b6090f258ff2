"""The layouts that the shared PyTorch layers cannot run, on either engine."""

from primus_core.config.experiment import Experiment
from primus_core.config.layout import require_divisor
from primus_core.model.specs import KDA, Attention, DeltaNet, Mamba, ShortConv, layer_specs

RECURRENT = frozenset({"DeltaNet", "KDA", "Mamba", "ShortConv"})


def check_layer_layout(experiment: Experiment) -> None:
    model, parallel, data = experiment.model, experiment.parallel, experiment.data
    shared = model.moe.shared_ffn_hidden_size if model.moe else 0
    require_divisor(experiment, "parallel.tensor", parallel.tensor, shared, "the shared expert's width")
    for mixer in dict.fromkeys(layer.mixer for layer in layer_specs(model)):
        if isinstance(mixer, DeltaNet):
            _check_heads(experiment, "the delta net's", mixer.value_heads, mixer.key_heads * mixer.key_dim)
        elif isinstance(mixer, Mamba):
            _check_heads(experiment, "Mamba's", mixer.heads, mixer.groups * mixer.state_dim)
        elif isinstance(mixer, KDA):
            _check_heads(experiment, "KDA's", mixer.heads, mixer.heads)
        elif isinstance(mixer, ShortConv):
            key, ranks = (
                "parallel.context" if parallel.context > 1 else "parallel.tensor",
                parallel.tensor * parallel.context,
            )
            require_divisor(experiment, key, ranks, model.hidden_size, "the short convolution's channels")
        elif isinstance(mixer, Attention):
            require_divisor(
                experiment, "parallel.tensor", parallel.tensor, mixer.kv_heads, "the key-value heads"
            )
            if mixer.head_dim > 256 and (mixer.window or mixer.sinks or mixer.softcap):
                problem = "attention with a window, sinks or a soft cap takes heads of up to 256"
                raise experiment.error(problem, "model.head_dim", "model.global_attention.head_dim")
    if parallel.context > 1 and data.seq_length % (pieces := 2 * parallel.context):
        problem = f"each row is cut into {pieces} pieces, so data.seq_length must be a multiple of that"
        raise experiment.error(problem, "parallel.context")


def _check_heads(experiment: Experiment, whose: str, heads: int, keys: int) -> None:
    """A recurrence runs along the whole row, so the context ranks split its heads too."""
    tensor, context = experiment.parallel.tensor, experiment.parallel.context
    require_divisor(experiment, "parallel.tensor", tensor, heads, f"{whose} heads")
    require_divisor(experiment, "parallel.tensor", tensor, keys, f"the channels of {whose} keys")
    where = " on a tensor rank" if tensor > 1 else ""
    require_divisor(experiment, "parallel.context", context, heads // tensor, f"{whose} heads{where}")
