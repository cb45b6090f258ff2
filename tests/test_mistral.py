"""Mistral on each engine, against transformers."""

import pytest
import torch
from harness.oracle import assert_follows, open_model, replay
from harness.sources import read_json, save_model
from harness.tiers import slow

from primus_core import load_experiment
from primus_core.model.huggingface import to_config

FROM_BASE = "model.from=base data.tokenizer=bytes model.ffn_hidden_size=24"


def test_a_preset_is_written_as_mistral_only_when_it_has_a_window():
    first, third = (to_config(load_experiment(None, [f"model=mistral_7B{v}"]).model) for v in ("", "_v0.3"))
    assert (first["model_type"], first["sliding_window"], third["model_type"]) == ("mistral", 4096, "llama")
    assert "layer_types" not in first  # with which transformers would open it as Ministral


@pytest.mark.e2e
@pytest.mark.parametrize(("backend", "window"), [("megatron", 5), ("titan", 5), slow("maxtext", 5)])
def test_it_is_imported_trained_and_exported_as_mistral(train, primus, backend, window):
    save_model("base", "mistral", sliding_window=window)
    run = train(FROM_BASE, backend=backend)
    curve = replay(run)
    assert_follows(run, curve)
    assert primus(f"export {run.folder} --to out").code == 0
    config = read_json("out/config.json")
    assert (config["model_type"], config["sliding_window"]) == ("mistral", window)
    torch.testing.assert_close(open_model("out").state_dict(), curve.model.state_dict(), atol=1e-3, rtol=0)
