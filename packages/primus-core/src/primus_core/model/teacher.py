"""The model that `distill.teacher` names."""

from primus_core.model.description import Model
from primus_core.model.hub import fetch_json, fetch_weights
from primus_core.model.huggingface import check_config, described
from primus_core.model.stored import StoredModel
from primus_core.model.weights import Weights, stored_weights


def teacher_model(source: str) -> Model:
    """From its config alone. Dropout is no obstacle, since a teacher does not train."""
    config = fetch_json(source, "config.json")
    check_config(config, answered=("attention_dropout", "router_jitter_noise"))
    return described(config)


def open_teacher(source: str) -> tuple[Model, Weights]:
    model, folder = teacher_model(source), fetch_weights(source)
    if model.tie_embeddings and StoredModel(folder).has_own_head():
        model = model.model_copy(update={"tie_embeddings": False})
    return model, stored_weights(folder, model)
