model:
  num_layers: 47
  hidden_size: 2048
  ffn_hidden_size: 10240
  num_heads: 20
  head_dim: 192
  vocab_size: 154880
  max_positions: 202752
  rope_theta: 1000000
  latent_attention: {q_rank: 768, kv_rank: 512, rope_dim: 64, value_dim: 256}
  moe:
    experts: 64
    top_k: 4
    ffn_hidden_size: 1536
    shared_ffn_hidden_size: 1536
    dense_layers: 1
    score: sigmoid
    expert_bias: true
    scale: 1.8
    balance_loss: 1e-4
data:
  tokenizer: zai-org/GLM-4.7-Flash
