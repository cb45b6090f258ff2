"""Models with random weights as Hugging Face folders, which load as a user's would."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import torch

from primus_core.digests import digest_of
from primus_core.model.huggingface import to_config
from primus_core.model.tensors import tensor_shapes
from primus_core.model.weights import portable_weights, write_weights


def random_model(model, store):
    """Its folder in `store`, written in bf16 unless it is there. A GPU draws it in a fraction of the time."""
    config, device = to_config(model), "cuda" if torch.cuda.is_available() else "cpu"
    folder, shapes, vectors = (
        Path(store, digest_of(config)[:12]),
        tensor_shapes(model),
        portable_weights(model, 0),
    )

    def draw(name):
        if len(shapes[name]) == 1:
            return vectors(name).astype(ml_dtypes.bfloat16)
        values = torch.empty(shapes[name], dtype=torch.bfloat16, device=device).normal_(0, model.init_std)
        return values.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)

    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            write_weights(draft, model, draw)
            (draft / "config.json").write_text(json.dumps(config))
            draft.replace(folder)
        torch.cuda.empty_cache()
    return folder
