"""`optimizer.decay_embeddings: false`."""

from collections.abc import Callable
from typing import Any

from megatron.core.optimizer.optimizer_config import ParamKey


def without_embedding(original: Callable[..., Any]) -> Callable[..., Any]:
    # The attribute marks a tied head's copy on the last pipeline stage, which must stay equal to the embedding.
    embedding = ParamKey(name="*word_embeddings.weight", attr="shared_embedding")
    return lambda config: original(config) | {embedding: {"wd_mult": 0.0}}
