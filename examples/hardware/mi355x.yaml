# As for the MI300X, with 288 GB: every example fits with nothing recomputed. It has not been run on this card.
extends: mi300x.yaml
train: {recompute: none}
