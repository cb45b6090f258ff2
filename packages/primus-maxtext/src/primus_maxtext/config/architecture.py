"""The model description in MaxText's terms."""

from typing import Any

from primus_core.backend import Model


def architecture(model: Model) -> dict[str, Any]:
    """What the aliases do not cover."""
    return {
        # Llama too. MaxText's Llama block folds the attention scale into the query weights, which changes
        # what Adam and weight decay do to them.
        "decoder_block": "qwen2",
        "mlp_activations": ["silu", "linear"],
        "normalize_embedding_logits": False,
        "enable_dropout": False,
        # Matched by name, because stacking the layers gives norms and biases a second dimension.
        "adamw_mask": ["/(scale|bias)(/|$)"],
    }
