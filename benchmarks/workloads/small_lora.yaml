# The same with LoRA on Llama 3.2 1B.
extends: small.yaml
model: {preset: llama3.2_1B, init: portable}
lora: {rank: 16}
