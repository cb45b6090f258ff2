"""The gated activation of a Llama-style MLP."""
