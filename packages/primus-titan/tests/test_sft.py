"""Fine-tuning on the real TorchTitan, against transformers run on one sample at a time."""

import pytest
from harness.chats import write_chats
from harness.families import QWEN2, plain
from harness.oracle import assert_follows, replay
from harness.tiers import nightly

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(f"{QWEN2} parallel.pipeline=2", id="pipeline"),
        nightly(f"{QWEN2} parallel.tensor=2 train.recompute=full", id="tensor"),
        nightly(f"{QWEN2} parallel.context=2 data.packing=false", id="unpacked"),
        nightly(plain("llama4_scout"), id="chunks"),
    ],
)
def test_the_curve_is_that_of_each_sample_alone(train, settings):
    run = train(f"{write_chats()} {settings}", backend="titan")
    assert_follows(run, replay(run))


def test_what_cannot_keep_samples_apart_is_refused(train):
    assert (
        "Set data.packing to false"
        in train(f"{write_chats()} train.kernels=stock", backend="titan", code=2).err
    )
