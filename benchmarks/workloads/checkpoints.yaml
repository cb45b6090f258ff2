# 317M parameters, and so few tokens that activations hide nothing.
model: {preset: tiny, init: native, num_layers: 24, hidden_size: 1024, ffn_hidden_size: 2816, num_heads: 16, num_kv_heads: 16, vocab_size: 4096}
data: {mock: true, seq_length: 8}
train: {steps: 2, global_batch_size: 4, precision: bf16}
eval: {steps: 0}
launch: {device: cpu}
