"""From router logits to each token's experts and their weights."""
