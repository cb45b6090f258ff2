"""Experiment files and overrides: types, precedence and mistakes."""

import codecs
import gzip
import json
import shlex
import time
from collections import ChainMap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from primus_core import ConfigError, load_experiment
from primus_core.backend import unlisted_keys
from primus_core.config.secrets import stored_value
from primus_core.loading.writer import to_short_yaml, to_yaml
from primus_core.settings.dotted import flatten, nest

pytestmark = pytest.mark.usefixtures("workdir")


def load(text="", overrides="", **files):
    for name, content in {"exp": text, **files}.items():
        path = Path(name.replace("__", "/") + ".yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return load_experiment("exp.yaml", shlex.split(overrides))


def refusal(*args, **files):
    with pytest.raises(ConfigError) as caught:
        load(*args, **files)
    return str(caught.value)


def test_values_take_the_type_of_their_field():
    experiment = load("optimizer: {lr: 1e-5}\ntrain: {steps: 1e3, seed: 010}\nlog: {wandb: 6e1234}")
    assert (experiment.optimizer.lr, experiment.train.steps, experiment.train.seed) == (1e-5, 1000, 10)
    assert experiment.log.wandb == "6e1234"
    assert load("train: {steps: 1_000}", "--optimizer.lr 1e-4").optimizer.lr == 1e-4


@pytest.mark.parametrize(
    "text", ["4:00:00", "no", "010", "1.10", "2*3", "$(id)", "`id`", "Et*1|t*2", "[0]*2+[1]"]
)
def test_text_stays_as_typed(text):
    assert load("", f"--log.wandb {shlex.quote(text)}").log.wandb == text
    if text[0] not in "`[":  # not plain scalars in YAML
        assert load(f"env:\n  X: {text}").env == {"X": text}


def test_arithmetic_is_never_evaluated():
    assert "expected a whole number, got '2*3'" in refusal("", "train.steps=2*3")


@pytest.mark.parametrize(("text", "value"), [("True", True), ("yes", True), ("false", False), ("off", False)])
def test_switches(text, value):
    assert load(f"data: {{mock: {text}}}").data.mock is value
    assert load("", f"--data.mock={text}").data.mock is value


def test_null_lists_and_bare_flags():
    experiment = load("train: {micro_batch_size: 2}", "--data.mask-eos --train.micro_batch_size null")
    assert experiment.train.micro_batch_size is None
    assert experiment.data.mask_eos is True
    assert load("", "--data.files '[a.txt, b.txt]'").data.files == (
        f"{Path.cwd()}/a.txt",
        f"{Path.cwd()}/b.txt",
    )
    assert load("log: {wandb: 'null'}").log.wandb == "null"


def test_the_three_forms_of_override_agree():
    forms = ["--train.global-batch-size 8", "--train.global_batch_size=8", "train.global_batch_size=8"]
    assert {load("", form).train.global_batch_size for form in forms} == {8}


def test_variables(monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    monkeypatch.setenv("EMPTY", "")
    experiment = load(
        "train:\n  steps: ${STEPS}\n  seed: ${EMPTY:-3}\n  deterministic: ${PROFILE:false}\n"
        "env:\n  A: x${EMPTY:y}${UNSET:${STEPS}}\n  B: $${STEPS}"
    )
    assert (experiment.train.steps, experiment.train.seed, experiment.train.deterministic) == (7, 3, False)
    assert experiment.env == {"A": "x7", "B": "${STEPS}"}
    assert refusal("\noutput: ${UNSET}").startswith("exp.yaml:2: output: the variable UNSET is not set")


def test_precedence_and_origins():
    experiment = load(
        "extends: [a.yaml, b.yaml]\nmodel: {preset: llama3.2_1B}\ntrain: {steps: 3, seed: 3}",
        "train.seed=4",
        a="model: {num_layers: 2}\ntrain: {steps: 1, seed: 1, global_batch_size: 1}",
        b="train: {steps: 2, global_batch_size: 2}",
    )
    assert (experiment.train.global_batch_size, experiment.train.steps, experiment.train.seed) == (2, 3, 4)
    assert (experiment.model.num_layers, experiment.model.hidden_size) == (2, 2048)
    keys = ["model.hidden_size", "model.num_layers", "train.steps", "train.seed", "optimizer.lr"]
    origins = ["preset llama3.2_1B", "a.yaml:1", "exp.yaml:3", "command line", None]
    assert [experiment.origin(key) for key in keys] == origins


# Values whose keys do not constrain each other, with the default of each.
_MERGED = {
    "train.steps": (st.integers(1, 99), 100),
    "train.micro_batch_size": (st.none() | st.integers(1, 9), None),
    "data.mask_eos": (st.booleans(), False),
    "model.num_layers": (st.integers(1, 9), 16),
    "launch.slurm.options": (st.lists(st.sampled_from(["--a", "--b"]), min_size=1, max_size=3), []),
}
_LAYER = st.fixed_dictionaries({}, optional={key: values for key, (values, _) in _MERGED.items()})


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(_LAYER, min_size=6, max_size=6), st.booleans(), st.sampled_from(["--{} {}", "--{}={}", "{}={}"])
)
def test_the_strongest_layer_that_sets_a_key_wins(layers, dotted, form):
    deep, first, second, own = (json.dumps(each if dotted else nest(each))[1:-1] for each in layers[:4])
    flags = [
        form.format(key, shlex.quote(json.dumps(value))) for each in layers[4:] for key, value in each.items()
    ]
    experiment = load(
        f"{{extends: [a.yaml, b.yaml], {own}}}",
        " ".join(flags),
        a=f"{{extends: deep.yaml, {first}}}",
        b=f"{{{second}}}",
        deep=f"{{model.preset: llama3.2_1B, {deep}}}",
    )
    expected = {key: default for key, (_, default) in _MERGED.items()} | dict(ChainMap(*reversed(layers)))
    values = flatten(experiment.to_dict())
    assert {key: values[key] for key in _MERGED} == expected
    for text in (to_yaml(experiment), to_short_yaml(experiment, Path.cwd())):
        assert load(text).to_dict() == experiment.to_dict()


def test_paths_are_relative_to_the_file_that_names_them():
    experiment = load(
        "extends: sub/base.yaml\noutput: out", sub__base="data: {files: [{path: c.txt, weight: 1}]}"
    )
    assert experiment.data.files[0].path == str(Path("sub/c.txt").absolute())
    assert experiment.output == str(Path("out").absolute())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  micro_batchsize: 9", "exp.yaml:2: train.micro_batchsize: unknown key."),
        ("train: {micro_batchsize: 9}", "Did you mean train.micro_batch_size?"),
        ("optimiser: {lr: 1}", "exp.yaml:1: optimiser.lr: unknown key. Did you mean optimizer?"),
        ("override: {a: 1}", "exp.yaml:1: override.a: unknown key"),
        ("train: {lr: 1}", "Did you mean optimizer.lr?"),
        ("model: {intermediate_size: 1}", "Did you mean model.ffn_hidden_size?"),
        ("train:\n  steps: 1\n  steps: 2", "exp.yaml:3: steps is given twice (first at exp.yaml:2)"),
        ("train.steps: 1\ntrain: {steps: 2}", "exp.yaml:2: train.steps is given twice"),
        ("train: {steps: many}", "exp.yaml:1: train.steps: expected a whole number, got 'many'"),
        ("train: {steps: 0}", "expected a number greater than 0"),
        ("train: {steps: }", "expected a whole number, got no value"),
        ("train: {steps: {a: 1}}", "train.steps takes a value, not a section"),
        ("train: 5", "expected a section of keys"),
        ("optimizer: {lr: nan}", "expected a finite number"),
        ("train: {precision: bf61}", "Did you mean bf16?"),
        ("model: llama3.2_1", "there is no preset 'llama3.2_1'. Did you mean llama3.2_1B?"),
        ("model: meta-llama/Llama-3.2-1B", "use model.from"),
        ("\nmodel: {preset: llama3_8B, num_kv_heads: 5}", "exp.yaml:2: model.num_kv_heads: num_heads (32) must"),
        ("data: {files: [{path: a, wieght: 1}]}", "entry 1: wieght: unknown key"),
        ("data: {mock: true, files: a.txt}", "exclude each other"),
        ("backend: megatorn", "Did you mean megatron?"),
        ("version: 2\nnew_key: 1", "Upgrade primus-core"),
        ("extends: exp.yaml", "exp.yaml:1: extends: this is a cycle: exp.yaml -> exp.yaml"),
        ("extends: none.yaml", "there is no file none.yaml"),
        ("train:\n\tsteps: 1", "exp.yaml:2: not valid YAML: YAML is indented with spaces"),
        ("train:\n\xa0\xa0steps: 1", "exp.yaml:2: this line has a no-break space"),
        ("```yaml\noutput: a\n```", "remove the Markdown fence"),
        ("model: {moe: {top_k: 2}}", "exp.yaml:1: model.moe.top_k: this switches model.moe on"),
        ("train: {step: 2}", "Did you mean train.steps?"),
        ("- a", "expected settings in the form"),
        ("output: !!python/object/apply:os.getcwd []", "is not supported"),
    ],
)  # fmt: skip
def test_mistakes_are_refused_with_their_place(text, message):
    assert message in refusal(text)


def test_every_mistake_is_reported_at_once():
    assert len(refusal("train: {steps: x, seed: y}").splitlines()) == 2


def test_runaway_files_are_refused_quickly():
    bomb = "env:\n  a0: &a0 [x, x]\n" + "".join(
        f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)
    )
    began = time.process_time()
    assert "aliases expand" in refusal(bomb)
    assert "levels deep" in refusal("output: " + "[" * 600 + "]" * 600)
    assert "levels deep" in refusal("env: &a {<<: *a}")
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode(), mtime=0),
    ],
)
def test_files_as_people_save_them(save):
    Path("my ünï.yaml").write_bytes(save("train:\n\n  steps: 5\nlog: {wandb: café}"))
    experiment = load_experiment("my ünï.yaml")
    assert (experiment.train.steps, experiment.log.wandb) == (5, "café")


def test_another_encoding_is_named_with_its_line():
    Path("exp.yaml").write_bytes("\nlog: {wandb: café}".encode("cp1252"))
    with pytest.raises(ConfigError, match=r"exp\.yaml:2: this is not UTF-8"):
        load_experiment("exp.yaml")


def test_an_ascii_locale_shows_any_name(cli):
    Path("exp.yaml").write_text("log: {wandb: Zoë}")
    shown = cli("config show exp.yaml", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0).ends()
    assert "wandb: Zo\\xeb" in shown.out


def test_check_judges_the_layout_that_the_environment_gives(primus, monkeypatch):
    monkeypatch.setenv("NNODES", "3")
    monkeypatch.setenv("GPUS_PER_NODE", "2")
    assert "on 6 data-parallel rank(s)" in primus("config check").err


def test_users_presets_lie_beside_their_files():
    files = {"sub__base": "model: mine", "sub__presets__mine": "preset: qwen3_0.6B\nnum_layers: 3"}
    model = load("extends: sub/base.yaml", **files).model
    assert (model.name, model.num_layers, model.qk_norm) == ("mine", 3, True)
    assert load("model: wide", wide="model: {preset: tiny, hidden_size: 256}").model.head_dim == 64
    assert "cycle" in refusal("model: a", presets__a="preset: b", presets__b="preset: a")


def test_null_switches_an_optional_section_off():
    assert load("model: llama3.2_1B").model.rope_scaling.factor == 32
    assert load("model: {preset: llama3.2_1B, rope_scaling: null}").model.rope_scaling is None


def test_a_presets_tokenizer_is_used_only_for_the_users_files():
    assert load("model: qwen3_0.6B").data.tokenizer == "bytes"
    assert load("model: qwen3_0.6B\ndata: {files: a.txt}").data.tokenizer == "Qwen/Qwen3-0.6B"


def test_a_resolved_experiment_loads_as_itself_and_keeps_secrets_out(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    first = load(
        "model: {preset: llama3.2_1B, rope_scaling: null}\nlog: {wandb: '$${a}'}\n"
        "env: {HF_TOKEN: s3cret, TOKENIZERS_PARALLELISM: no, N: 'null', E: ''}"
    )
    text = to_yaml(first, stored_value)
    assert "s3cret" not in text
    assert load(text).to_dict() == first.to_dict()


def test_experiments_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        load().train.steps = 1


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("checkpoint.*", {}),
        ("checkpoint checkpoint.from checkpoint.keep", {}),
        ("checkpoint checkpoint.keep", {"checkpoint.from": "earlier"}),
        ("checkpoint", {"checkpoint.from": "earlier", "checkpoint.keep": 7}),
    ],
)
def test_an_adapter_learns_which_changed_keys_it_has_not_listed(listed, expected):
    experiment = load("model: tiny\ncheckpoint: {from: earlier, keep: 7}")
    found = dict(unlisted_keys(experiment, {"version", "output", "model.*", "data.*", *listed.split()}))
    assert {
        key: Path(value).name if key.endswith("from") else value for key, value in found.items()
    } == expected


def test_a_section_that_an_adapter_has_not_listed_comes_out_whole():
    experiment = load("model: tiny\ncheckpoint: {keep: 7}")
    assert dict(unlisted_keys(experiment, {"checkpoint.keep"}))["checkpoint"] == experiment.checkpoint
