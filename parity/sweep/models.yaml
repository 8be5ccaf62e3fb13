# Widely used open models, whose layers the shipped profiles hold. Each has the keys of its
# config.json that size a linear layer. The other keys, depth among them, are transformers' defaults.

ERNIE-4.5-0.3B: {model_type: ernie4_5, dtype: bfloat16, hidden_size: 1024, intermediate_size: 3072, vocab_size: 103424,
  num_attention_heads: 16, num_key_value_heads: 2, head_dim: 128}
ERNIE-4.5-21B-A3B: {model_type: ernie4_5_moe, dtype: bfloat16, hidden_size: 2560, intermediate_size: 12288,
  vocab_size: 103424, num_attention_heads: 20, num_key_value_heads: 4, moe_intermediate_size: 1536, moe_num_experts: 64,
  moe_k: 6, moe_num_shared_experts: 2}
ERNIE-4.5-300B-A47B: {model_type: ernie4_5_moe, dtype: bfloat16, hidden_size: 8192, intermediate_size: 28672,
  vocab_size: 103424, num_attention_heads: 64, num_key_value_heads: 8, moe_intermediate_size: 3584, moe_num_experts: 64,
  moe_k: 8, moe_num_shared_experts: 0}

Llama-2-7B: {model_type: llama, dtype: float16, hidden_size: 4096, intermediate_size: 11008, vocab_size: 32000,
  num_attention_heads: 32, num_key_value_heads: 32}
Llama-3.1-8B: {model_type: llama, dtype: bfloat16, hidden_size: 4096, intermediate_size: 14336, vocab_size: 128256,
  num_attention_heads: 32, num_key_value_heads: 8}
Llama-3.1-70B: {model_type: llama, dtype: bfloat16, hidden_size: 8192, intermediate_size: 28672, vocab_size: 128256,
  num_attention_heads: 64, num_key_value_heads: 8}
Llama-3.2-1B: {model_type: llama, dtype: bfloat16, hidden_size: 2048, intermediate_size: 8192, vocab_size: 128256,
  num_attention_heads: 32, num_key_value_heads: 8}
Llama-3.2-3B: {model_type: llama, dtype: bfloat16, hidden_size: 3072, intermediate_size: 8192, vocab_size: 128256,
  num_attention_heads: 24, num_key_value_heads: 8}

Qwen2.5-0.5B: {model_type: qwen2, dtype: bfloat16, hidden_size: 896, intermediate_size: 4864, vocab_size: 151936,
  num_attention_heads: 14, num_key_value_heads: 2}
Qwen2.5-1.5B: {model_type: qwen2, dtype: bfloat16, hidden_size: 1536, intermediate_size: 8960, vocab_size: 151936,
  num_attention_heads: 12, num_key_value_heads: 2}
Qwen2.5-3B: {model_type: qwen2, dtype: bfloat16, hidden_size: 2048, intermediate_size: 11008, vocab_size: 151936,
  num_attention_heads: 16, num_key_value_heads: 2}
Qwen2.5-7B: {model_type: qwen2, dtype: bfloat16, hidden_size: 3584, intermediate_size: 18944, vocab_size: 152064,
  num_attention_heads: 28, num_key_value_heads: 4}
Qwen2.5-14B: {model_type: qwen2, dtype: bfloat16, hidden_size: 5120, intermediate_size: 13824, vocab_size: 152064,
  num_attention_heads: 40, num_key_value_heads: 8}
Qwen2.5-32B: {model_type: qwen2, dtype: bfloat16, hidden_size: 5120, intermediate_size: 27648, vocab_size: 152064,
  num_attention_heads: 40, num_key_value_heads: 8}
Qwen2.5-72B: {model_type: qwen2, dtype: bfloat16, hidden_size: 8192, intermediate_size: 29568, vocab_size: 152064,
  num_attention_heads: 64, num_key_value_heads: 8}
Qwen3-0.6B: {model_type: qwen3, dtype: bfloat16, hidden_size: 1024, intermediate_size: 3072, vocab_size: 151936,
  num_attention_heads: 16, num_key_value_heads: 8, head_dim: 128}
Qwen3-1.7B: {model_type: qwen3, dtype: bfloat16, hidden_size: 2048, intermediate_size: 6144, vocab_size: 151936,
  num_attention_heads: 16, num_key_value_heads: 8, head_dim: 128}
Qwen3-4B: {model_type: qwen3, dtype: bfloat16, hidden_size: 2560, intermediate_size: 9728, vocab_size: 151936,
  num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128}
Qwen3-8B: {model_type: qwen3, dtype: bfloat16, hidden_size: 4096, intermediate_size: 12288, vocab_size: 151936,
  num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128}
Qwen3-14B: {model_type: qwen3, dtype: bfloat16, hidden_size: 5120, intermediate_size: 17408, vocab_size: 151936,
  num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128}
Qwen3-32B: {model_type: qwen3, dtype: bfloat16, hidden_size: 5120, intermediate_size: 25600, vocab_size: 151936,
  num_attention_heads: 64, num_key_value_heads: 8, head_dim: 128}
Qwen3-30B-A3B: {model_type: qwen3_moe, dtype: bfloat16, hidden_size: 2048, intermediate_size: 6144, vocab_size: 151936,
  num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, moe_intermediate_size: 768, num_experts_per_tok: 8,
  num_experts: 128}
Qwen3-235B-A22B: {model_type: qwen3_moe, dtype: bfloat16, hidden_size: 4096, intermediate_size: 12288,
  vocab_size: 151936, num_attention_heads: 64, num_key_value_heads: 4, head_dim: 128, moe_intermediate_size: 1536,
  num_experts_per_tok: 8, num_experts: 128}

DeepSeek-V2-Lite: {model_type: deepseek_v2, dtype: bfloat16, hidden_size: 2048, intermediate_size: 10944,
  vocab_size: 102400, num_attention_heads: 16, num_key_value_heads: 16, moe_intermediate_size: 1408,
  n_routed_experts: 64, num_experts_per_tok: 6, n_shared_experts: 2, first_k_dense_replace: 1, kv_lora_rank: 512,
  q_lora_rank: null}
DeepSeek-V3: {model_type: deepseek_v3, dtype: bfloat16, hidden_size: 7168, intermediate_size: 18432, vocab_size: 129280,
  num_attention_heads: 128, num_key_value_heads: 128, moe_intermediate_size: 2048, n_routed_experts: 256,
  num_experts_per_tok: 8, n_shared_experts: 1, first_k_dense_replace: 3, q_lora_rank: 1536, kv_lora_rank: 512}

Mistral-7B-v0.1: {model_type: mistral, dtype: bfloat16, hidden_size: 4096, intermediate_size: 14336, vocab_size: 32000,
  num_attention_heads: 32, num_key_value_heads: 8}
Mistral-7B-v0.3: {model_type: mistral, dtype: bfloat16, hidden_size: 4096, intermediate_size: 14336, vocab_size: 32768,
  num_attention_heads: 32, num_key_value_heads: 8}
Mixtral-8x7B: {model_type: mixtral, dtype: bfloat16, hidden_size: 4096, intermediate_size: 14336, vocab_size: 32000,
  num_attention_heads: 32, num_key_value_heads: 8, num_local_experts: 8, num_experts_per_tok: 2}
Mixtral-8x22B: {model_type: mixtral, dtype: bfloat16, hidden_size: 6144, intermediate_size: 16384, vocab_size: 32000,
  num_attention_heads: 48, num_key_value_heads: 8, num_local_experts: 8, num_experts_per_tok: 2}

Gemma-2-2B: {model_type: gemma2, dtype: bfloat16, hidden_size: 2304, intermediate_size: 9216, vocab_size: 256000,
  num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256}
Gemma-2-9B: {model_type: gemma2, dtype: bfloat16, hidden_size: 3584, intermediate_size: 14336, vocab_size: 256000,
  num_attention_heads: 16, num_key_value_heads: 8, head_dim: 256}
Gemma-3-4B: {model_type: gemma3_text, dtype: bfloat16, hidden_size: 2560, intermediate_size: 10240, vocab_size: 262208,
  num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256}
Gemma-3-12B: {model_type: gemma3_text, dtype: bfloat16, hidden_size: 3840, intermediate_size: 15360, vocab_size: 262208,
  num_attention_heads: 16, num_key_value_heads: 8, head_dim: 256}
Gemma-3-27B: {model_type: gemma3_text, dtype: bfloat16, hidden_size: 5376, intermediate_size: 21504, vocab_size: 262208,
  num_attention_heads: 32, num_key_value_heads: 16, head_dim: 128}

GLM-4-9B: {model_type: glm4, dtype: bfloat16, hidden_size: 4096, intermediate_size: 13696, vocab_size: 151552,
  num_attention_heads: 32, num_key_value_heads: 2, head_dim: 128}
GLM-4.5-Air: {model_type: glm4_moe, dtype: bfloat16, hidden_size: 4096, intermediate_size: 10944, vocab_size: 151552,
  num_attention_heads: 96, num_key_value_heads: 8, head_dim: 128, moe_intermediate_size: 1408, n_routed_experts: 128,
  num_experts_per_tok: 8, n_shared_experts: 1, first_k_dense_replace: 1, attention_bias: true}
GLM-4.5: {model_type: glm4_moe, dtype: bfloat16, hidden_size: 5120, intermediate_size: 12288, vocab_size: 151552,
  num_attention_heads: 96, num_key_value_heads: 8, head_dim: 128, moe_intermediate_size: 1536, n_routed_experts: 160,
  num_experts_per_tok: 8, n_shared_experts: 1, first_k_dense_replace: 1, attention_bias: true}

Phi-3-mini: {model_type: phi3, dtype: bfloat16, hidden_size: 3072, intermediate_size: 8192, vocab_size: 32064,
  num_attention_heads: 32, num_key_value_heads: 32}
Phi-4: {model_type: phi3, dtype: bfloat16, hidden_size: 5120, intermediate_size: 17920, vocab_size: 100352,
  num_attention_heads: 40, num_key_value_heads: 10}
gpt-oss-20b: {model_type: gpt_oss, dtype: bfloat16, hidden_size: 2880, intermediate_size: 2880, vocab_size: 201088,
  num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64, num_local_experts: 32, num_experts_per_tok: 4}
gpt-oss-120b: {model_type: gpt_oss, dtype: bfloat16, hidden_size: 2880, intermediate_size: 2880, vocab_size: 201088,
  num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64, num_local_experts: 128, num_experts_per_tok: 4}
GPT-2: {model_type: gpt2, dtype: float32, n_embd: 768, vocab_size: 50257}
BERT-base: {model_type: bert, dtype: float32, hidden_size: 768, intermediate_size: 3072, vocab_size: 30522,
  num_attention_heads: 12}
