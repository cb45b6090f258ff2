"""TorchTitan's name for each of Hugging Face's tensors. Their layouts are the same."""

from primus_core.backend import Model
from primus_core.training import tensor_shapes

_RENAMED = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def titan_names(model: Model) -> dict[str, str]:
    return {name: _rename(name) for name in tensor_shapes(model)}


def plain_name(name: str) -> str:
    """A parameter's name without the wrappers that recomputing and compiling add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _rename(name: str) -> str:
    for theirs, titans in _RENAMED.items():
        name = name.replace(theirs, titans)
    return name
