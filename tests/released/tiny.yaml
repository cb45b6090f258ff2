model: {preset: tiny, num_layers: 1, hidden_size: 8, ffn_hidden_size: 8, num_heads: 2, num_kv_heads: 1, vocab_size: 257, tie_embeddings: true, init_std: 0.1}
data: {files: corpus.txt, seq_length: 16, held_out: 0.1}
train: {steps: 2, global_batch_size: 4, micro_batch_size: 2, precision: fp32}
optimizer: {lr: 3e-2, warmup_steps: 1, decay_steps: 8}
eval: {steps: 1}
launch: {device: cpu}
