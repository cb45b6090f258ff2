"""The output layers of a student and its teacher, fused with the KL divergence between them."""
