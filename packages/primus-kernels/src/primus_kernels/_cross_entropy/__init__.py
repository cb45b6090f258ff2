"""The output projection and its cross-entropy loss, without ever holding all the logits."""
