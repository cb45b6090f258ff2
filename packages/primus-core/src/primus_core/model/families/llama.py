"""Llama 2 and 3, and SmolLM2."""

from primus_core.model.family import Family


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"
    general = True
    defaults = Family.defaults | {"max_position_embeddings": 2048}
