"""A rank describes only its own part of the optimizer's state."""

import itertools
import math

import numpy as np
import pytest
from torch.distributed.checkpoint.filesystem import FileSystemReader

from primus_core.checkpoint.store import complete_checkpoints
from primus_megatron.patches.optimizer_shards import blocks


@pytest.mark.parametrize("shape", [(7,), (3, 4), (2, 3, 4), (3, 1, 2)])
def test_the_blocks_of_a_flat_range_are_its_elements_in_order(shape):
    whole = np.arange(math.prod(shape)).reshape(shape)
    for start, stop in itertools.combinations(range(whole.size + 1), 2):
        found = list(blocks(shape, start, stop))
        parts = [whole[*(slice(at, at + size) for at, size in zip(*each, strict=True))] for each in found]
        assert [element for part in parts for element in part.ravel()] == list(range(start, stop))
        assert len(found) < 2 * len(shape)


@pytest.mark.e2e
@pytest.mark.slow
def test_a_parameter_that_two_ranks_share_is_saved_in_parts(train):
    """Gathered, the embedding would be one chunk."""
    run = train(
        "train.steps=1 eval.steps=0 launch.processes=2 model.vocab_size=2000 model.tie_embeddings=true"
    )
    stored = FileSystemReader(complete_checkpoints(run.folder)[0].path).read_metadata().state_dict_metadata
    for state in ("param", "exp_avg", "exp_avg_sq"):
        entry = stored[f"optimizer.state.{state}.embedding.word_embeddings.weight"]
        sizes = [math.prod(chunk.sizes) for chunk in entry.chunks]
        assert sum(sizes) == math.prod(entry.size)
        assert max(sizes) < 0.7 * sum(sizes)
