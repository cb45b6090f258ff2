model:
  preset: qwen3_5_35B_A3B
  num_layers: 48
  ffn_hidden_size: 5120
  vocab_size: 151936
  rope_sections: null
  moe: {experts: 512, top_k: 10}
data:
  tokenizer: Qwen/Qwen3-Next-80B-A3B-Instruct
