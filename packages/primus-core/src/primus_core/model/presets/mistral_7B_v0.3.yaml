model:
  preset: mistral_7B
  vocab_size: 32768
  mixers: [attention]
  window: null
  rope_theta: 1000000
data:
  tokenizer: mistralai/Mistral-7B-v0.3
