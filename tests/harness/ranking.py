"""An objective from outside Primus, with all that the seam offers: pairs, further arrays, a late weight, metrics."""

import random
from dataclasses import replace

from primus_core import Objective

ENTRY_POINTS = """[primus.objectives]
rank = harness.ranking:RANK
judge = harness.ranking:JUDGE
halved = harness.ranking:HALVED
"""


def split(fields):
    if "worse" not in fields:
        raise ValueError("this record has no 'worse' answer")
    return [fields[name] | {"margin": fields["margin"]} for name in ("better", "worse")]


def better_alone(fields):
    return split(fields)[:1]


def loss(head, hidden, batch, signs=(1, -1)):
    """softplus(margin - (s[better] - s[worse])), where s is a weighted sum of a sample's log-probabilities."""
    from torch.nn.functional import softplus

    scores = batch.sum_by_sample(head.log_probs(hidden, batch) * batch.per_token["token_weights"])
    gaps = scores.view(-1, len(signs)) @ scores.new_tensor(signs)
    losses = softplus(batch.per_sample["margin"][:: len(signs)] - gaps)
    return losses.sum(), {"gap": (gaps.sum(), len(gaps)), "score": (scores.sum(), len(scores))}


def loss_alone(*inputs):
    return loss(*inputs, signs=(1,))


def halved(head, hidden, batch):
    """The metric goes through the head a second time, and must add nothing to its gradient."""
    return -head.log_probs(hidden, batch).sum() / 2, {
        "whole": (-head.log_probs(hidden, batch).sum(), batch.count)
    }


RANK = Objective(
    split=split,
    group_size=2,
    mean_over="groups",
    per_token=("token_weights",),
    per_sample=("margin",),
    loss="harness.ranking:loss",
)
JUDGE = replace(RANK, split=better_alone, group_size=1, loss="harness.ranking:loss_alone")
HALVED = Objective(conversations=False, loss="harness.ranking:halved")


def pairs(count=40):
    draw = random.Random(0)

    def answer():
        tokens = draw.choices(range(1, 250), k=draw.randint(4, 12))
        weights = [draw.randint(1, 8) / 32 for _ in tokens]
        return {"input_ids": tokens, "labels": [-100, -100, *tokens[2:]], "token_weights": weights}

    return [{"better": answer(), "worse": answer(), "margin": number / 64} for number in range(count)]
