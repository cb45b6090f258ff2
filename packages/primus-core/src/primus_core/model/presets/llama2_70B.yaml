model:
  preset: llama2_7B
  num_layers: 80
  hidden_size: 8192
  ffn_hidden_size: 28672
  num_heads: 64
  num_kv_heads: 8
data:
  tokenizer: meta-llama/Llama-2-70b-hf
