"""Presets, tensor names, first weights and FLOP counts, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from primus_core import ConfigError, load_experiment
from primus_core.config.presets import preset_files
from primus_core.loading.assemble import load_preset
from primus_core.model import weights as weights_module
from primus_core.model.huggingface import to_config
from primus_core.model.rotary import rotary_frequencies
from primus_core.model.tensors import count_parameters, flops_per_token, tensor_shapes
from primus_core.model.weights import portable_weights, stored_weights, write_weights
from primus_core.worker.throughput import throughput

PUBLISHED = {
    "llama2_7B": 6_738_415_616,
    "llama2_13B": 13_015_864_320,
    "llama2_70B": 68_976_648_192,
    "llama3_8B": 8_030_261_248,
    "llama3.1_8B": 8_030_261_248,
    "llama3.1_405B": 405_853_388_800,
    "llama3.2_1B": 1_235_814_400,
    "llama3.2_3B": 3_212_749_824,
    "llama3.3_70B": 70_553_706_496,
    "qwen2.5_0.5B": 494_032_768,
    "qwen2.5_1.5B": 1_543_714_304,
    "qwen2.5_3B": 3_085_938_688,
    "qwen2.5_7B": 7_615_616_512,
    "qwen2.5_14B": 14_770_033_664,
    "qwen2.5_32B": 32_763_876_352,
    "qwen2.5_72B": 72_706_203_648,
    "qwen3_0.6B": 596_049_920,
    "qwen3_1.7B": 1_720_574_976,
    "qwen3_4B": 4_022_468_096,
    "qwen3_8B": 8_190_735_360,
    "qwen3_14B": 14_768_307_200,
    "qwen3_32B": 32_762_123_264,
    "gemma3_270M": 268_098_176,
    "gemma3_1B": 999_885_952,
    # Google's counts of the language models, and the 64 rows that Hugging Face's embeddings have beyond them.
    "gemma3_4B": 3_880_099_328 + 64 * 2560,
    "gemma3_12B": 11_765_788_416 + 64 * 3840,
    "gemma3_27B": 27_009_002_240 + 64 * 5376,
    "mistral_7B": 7_241_732_096,
    "mistral_7B_v0.3": 7_248_023_552,
    "mixtral_8x7B": 46_702_792_704,
    "mixtral_8x22B": 140_620_634_112,
    "qwen3_30B_A3B": 30_532_122_624,
    "qwen3_235B_A22B": 235_093_634_560,
    "deepseek_v2_lite": 15_706_484_224,
    "deepseek_v2": 235_741_434_880,
    "deepseek_v3": 671_026_404_352,
    "gpt_oss_20B": 20_914_757_184,
    "gpt_oss_120B": 116_829_156_672,
    "mamba2_130M": 128_989_632,
    "smollm2_135M": 134_515_008,
}


def in_transformers(model, **options):
    config = transformers.AutoConfig.for_model(**to_config(model))
    return transformers.AutoModelForCausalLM.from_config(config, **options)


@pytest.mark.parametrize(("name", "count"), PUBLISHED.items())
def test_presets_have_the_published_parameter_counts(name, count):
    assert count_parameters(load_preset(name)) == count


@pytest.mark.parametrize(("name", "billions"), [("grok1_314B", 314), ("grok2_270B", 270)])
def test_grok_is_within_a_percent_of_its_rounded_published_size(name, billions):
    assert count_parameters(load_preset(name)) == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize(
    "name",
    ["llama4_17B16E", "llama4_17B128E", "qwen3_5_35B_A3B", "mamba2_370M", "gpt_oss_20B", "deepseek_v3"],
)
def test_transformers_counts_the_same_parameters(name):
    model = load_preset(name).model_copy(update={"num_layers": 4})
    with torch.device("meta"):
        assert in_transformers(model).num_parameters() == count_parameters(model)


@pytest.mark.nightly
@pytest.mark.parametrize(
    "name", [name for name in preset_files(Path()) if not name.startswith(("grok", "zebra"))]
)
def test_transformers_counts_the_same_parameters_in_every_whole_preset(name):
    with torch.device("meta"):
        assert in_transformers(load_preset(name)).num_parameters() == count_parameters(load_preset(name))


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("phi4", "llama"), ("qwen3_8B", "qwen3"), ("kimi_k2", "deepseek_v3"), ("glm4.7_flash", "deepseek_v3")],
)
def test_a_network_that_several_families_describe_is_exported_as_the_general_one(name, model_type):
    assert to_config(load_preset(name))["model_type"] == model_type


@pytest.mark.parametrize("name", ["gpt_oss_20B", "deepseek_v2", "llama4_17B16E", "qwen3_5_35B_A3B"])
def test_scaled_and_partial_frequencies_are_those_of_transformers(name):
    model = load_preset(name).model_copy(update={"num_layers": 4})
    with torch.device("meta"):
        theirs = in_transformers(model)
    frequencies = type(theirs.model.rotary_emb)(theirs.config).inv_freq
    np.testing.assert_allclose(rotary_frequencies(model), frequencies, rtol=2e-6)


def test_a_model_that_transformers_lacks_is_not_exported_as_another():
    with pytest.raises(ConfigError, match="differs in: attention_sinks"):
        to_config(load_preset("tiny").model_copy(update={"attention_sinks": True}))


@pytest.mark.parametrize("name", ["llama2_7B", "llama3.2_1B", "qwen2.5_7B", "qwen3_0.6B"])
def test_names_shapes_and_frequencies_are_those_of_transformers(name):
    model = load_preset(name).model_copy(update={"num_layers": 2})
    with torch.device("meta"):
        theirs = in_transformers(model)
    assert tensor_shapes(model) == {key: tuple(weight.shape) for key, weight in theirs.named_parameters()}
    frequencies = type(theirs.model.rotary_emb)(theirs.config).inv_freq
    np.testing.assert_allclose(rotary_frequencies(model), frequencies, rtol=1e-6)


def test_portable_weights_depend_on_seed_and_name_alone():
    tiny, name = load_preset("tiny"), "model.layers.1.mlp.up_proj.weight"
    drawn = portable_weights(tiny, 1)(name)
    assert np.array_equal(drawn, portable_weights(tiny.model_copy(update={"num_layers": 9}), 1)(name))
    assert not np.array_equal(drawn, portable_weights(tiny, 2)(name))
    assert not np.array_equal(drawn, portable_weights(tiny, 1)(name.replace("up", "gate")))
    assert drawn.std() == pytest.approx(0.02, rel=0.02)


def test_a_sharded_bf16_folder_is_read_and_written_unchanged(workdir, monkeypatch):
    theirs = in_transformers(
        load_preset("tiny").model_copy(update={"rope_theta": 777.0}), dtype=torch.bfloat16
    )
    theirs.save_pretrained("in", max_shard_size="500KB")
    model = load_experiment(None, ["model.from=in"]).model
    assert model.rope_theta == 777
    monkeypatch.setattr(weights_module, "_SHARD_BYTES", 400_000)
    theirs.config.save_pretrained("out")
    write_weights(workdir / "out", model, stored_weights(workdir / "in", model))
    again = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    with pytest.raises(ConfigError, match=r"lack model\.layers\.4\."):
        stored_weights(workdir / "in", model.model_copy(update={"num_layers": 5}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "'bert'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "qwen3_5_text", "partial_rotary_factor": "half"}, "wrong type"),
        ({"rope_scaling": {"type": "odd"}}, "odd"),
    ],
)
def test_a_model_that_we_would_misread_is_refused(workdir, change, message):
    (workdir / "config.json").write_text(json.dumps(to_config(load_preset("tiny")) | change))
    with pytest.raises(ConfigError, match=message):
        load_experiment(None, ["model.from=."])


def test_flops_equal_torchs_count_with_causal_attention_halved():
    model, length = load_preset("tiny"), 64
    with FlopCounterMode(display=False) as counter:
        in_transformers(model, attn_implementation="eager")(
            torch.zeros(1, length, dtype=int)
        ).logits.sum().backward()
    counts = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    expected = counts["aten.mm"] + counts["aten.bmm"] / 2
    assert flops_per_token(model, length) * length == pytest.approx(expected, rel=1e-4)
    assert throughput(989e9, 1000, 2.0, 2, "NVIDIA H200").mfu == pytest.approx(0.25)
