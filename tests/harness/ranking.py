"""An objective from outside Primus, with all that the seam offers: pairs, further arrays, a late weight, metrics."""

import random

from primus_core import Objective

ENTRY_POINTS = "[primus.objectives]\nrank = harness.ranking:RANK\n"


def split(fields):
    if "worse" not in fields:
        raise ValueError("this record has no 'worse' answer")
    return [fields[name] | {"margin": fields["margin"]} for name in ("better", "worse")]


def loss(head, hidden, batch):
    """softplus(margin - (s[better] - s[worse])), where s is a weighted sum of a sample's log-probabilities."""
    from torch.nn.functional import softplus

    scores = batch.sum_by_sample(head.log_probs(hidden, batch) * batch.per_token["token_weights"])
    gaps, pairs = scores[0::2] - scores[1::2], len(scores) // 2
    losses = softplus(batch.per_sample["margin"][0::2] - gaps)
    return losses.sum(), {"gap": (gaps.sum(), pairs), "score": (scores.sum(), len(scores))}


RANK = Objective(
    split=split,
    group_size=2,
    mean_over="groups",
    per_token=("token_weights",),
    per_sample=("margin",),
    loss="harness.ranking:loss",
)


def pairs(count=40):
    draw = random.Random(0)

    def answer():
        tokens = draw.choices(range(1, 250), k=draw.randint(4, 12))
        weights = [draw.randint(1, 8) / 32 for _ in tokens]
        return {"input_ids": tokens, "labels": [-100, -100, *tokens[2:]], "token_weights": weights}

    return [{"better": answer(), "worse": answer(), "margin": number / 64} for number in range(count)]
