"""A teacher's hidden states in bf16, against transformers in fp64. On Hopper, plain layers have their own kernels."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness.fp8 import with_fp8_linears
from harness.oracle import open_model
from harness.sources import save_noisy
from harness.tiers import on_gpu

from primus_core.data.batch import Batch
from primus_core.model.specs import layer_specs
from primus_core.model.teacher import open_teacher
from primus_kernels._runtime.nvrtc import Kernel
from primus_kernels.layers.frozen import Teacher
from primus_kernels.layers.groups import Group
from primus_kernels.layers.micro_batch import MicroBatch

SHAPE = {"hidden_size": 320, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"num_hidden_layers": 2, "initializer_range": 0.05}


def rows(packed):
    """Two rows: each a document, or two samples whose first tokens are not trained."""
    tokens, positions = np.random.default_rng(0).integers(200, size=(2, 150)), np.indices((2, 150))[1]
    if not packed:
        return Batch(tokens, tokens, positions >= 0, positions)
    segments = (positions >= 90).astype(np.int32)
    return Batch(tokens, tokens, positions % 90 >= 20, positions % 90, segments, positions < 0)


def hidden_states(batch, impl, fp8=False):
    model, weights = open_teacher(str(Path("teacher").absolute()))
    student = SimpleNamespace(
        dtype=torch.bfloat16, device=torch.device("cuda"), tensor=Group(), context=Group()
    )
    teacher = Teacher(
        student, specs=layer_specs(model), tied=model.tie_embeddings, source=weights, hidden_size=model.hidden_size,
        norm_eps=model.norm_eps, zero_centered_norms=False, impl=impl, report=print, error=ValueError,
        packed=batch.segments is not None, deterministic=False, fp8=False, fp8_weights=fp8,
    )  # fmt: skip
    return teacher(MicroBatch(batch, teacher.host)).flatten(0, 1).cpu().double()


def exact_states(model, batch):
    packed = batch.segments is not None
    samples = torch.from_numpy(batch.tokens).split(90 if packed else 150, 1)
    exact = torch.cat([model.model(each).last_hidden_state for each in samples], 1)
    return exact[torch.from_numpy(batch.loss_mask)] if packed else exact.transpose(0, 1).flatten(0, 1)


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """The names of the Hopper kernels that have run."""
    monkeypatch.chdir(tmp_path)
    names, launch = set(), Kernel.launch
    monkeypatch.setattr(
        Kernel, "launch", lambda kernel, *args: (names.add(kernel.name), launch(kernel, *args))
    )
    return names


FAMILIES = pytest.mark.parametrize(
    ("family", "changes", "packed", "fused"),
    [
        on_gpu("llama", {"head_dim": 128}, True, True),
        on_gpu("qwen3", {"head_dim": 128}, False, True),
        on_gpu("mistral", {"head_dim": 64, "sliding_window": 40}, True, True),
        on_gpu("qwen2", {"hidden_size": 256}, True, False),  # for its biases
    ],
)


@FAMILIES
def test_it_is_as_near_as_plain_pytorch(launched, family, changes, packed, fused):
    save_noisy("teacher", family, **SHAPE | changes)
    batch = rows(packed)
    exact = exact_states(open_model(Path("teacher")), batch)
    ours, plain = (
        (hidden_states(batch, impl) - exact).norm() / exact.norm() for impl in ("auto", "reference")
    )
    assert ours < 1.1 * plain < 0.03
    assert ("frozen_matmul_hopper" in launched) == (fused and "attention_forward_hopper" in launched)


@FAMILIES
def test_in_fp8_it_is_as_near_as_the_rounding_allows(launched, family, changes, packed, fused):
    save_noisy("teacher", family, **SHAPE | changes | {"intermediate_size": 208})
    batch, model = rows(packed), open_model(Path("teacher"))
    exact = exact_states(model, batch)
    rounding = (exact_states(with_fp8_linears(model), batch) - exact).norm()
    assert 0.85 < (hidden_states(batch, "auto", fp8=True) - exact).norm() / rounding < 1.15
    assert ("frozen_matmul_hopper" in launched) == (fused and "attention_forward_hopper" in launched)
