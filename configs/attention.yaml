# Attention in the shapes of today's models. A CPU skips those that are past its budget.
name: attention
cpu_budget: 2^30
backends:
  flash: {kind: torch, attention: flash}
  efficient: {kind: torch, attention: efficient}
  cudnn: {kind: torch, attention: cudnn}
  math: {kind: torch, attention: math}
  paddle: {}
pairs: [[flash, math], [efficient, math], [cudnn, math], [cudnn, flash], [paddle, math]]
sweeps:
  # Grouped heads of 128, as in Llama 3 8B: prefill, training, decode and a chunk of a prefill
  - &llama {op: attention, heads: 32, kv_heads: 8, queries: 4096, keys: 4096, head_dim: 128,
            dtype: bf16, layout: tt, mask: causal}
  - {<<: *llama, queries: 704, keys: 704, grad: all}
  - {<<: *llama, queries: 192, keys: 192, grad: [none, all], form: fused}
  - {<<: *llama, batch: 4, queries: 1, keys: [1001, 32768], layout: tn, form: cache,
     mask: [none, padding]}
  - {<<: *llama, queries: 65, keys: 1000, mask: causal_end}
  # Seven heads in a group, as in Qwen2.5 7B
  - {<<: *llama, heads: 28, kv_heads: 4, queries: [1, 300], keys: 300, mask: causal_end}
  # A sliding window, as in gpt-oss, and with heads of 256, as in Gemma 3
  - {<<: *llama, heads: 64, head_dim: 64, queries: [1, 320], keys: 320, mask: window=128}
  - {<<: *llama, heads: 8, kv_heads: 4, head_dim: 256, queries: [1, 2048], keys: 2048,
     mask: window=1024}
  # A narrower V, as in DeepSeek-V3
  - {<<: *llama, heads: 16, kv_heads: 16, head_dim: 192, v_dim: 128, queries: 400, keys: 400,
     scale: 0.135, grad: [none, all]}
  # One head of K and V, passed with stride 0, as in Gemma 2B
  - {op: attention, heads: 8, queries: [32, 33], keys: 129, head_dim: 256, dtype: bf16,
     form: expanded, mask: causal}
  # Encoders: BERT's padding, ViT's 197 patches, T5's bias and Whisper's cross-attention
  - &encoder {op: attention, batch: 2, heads: 12, queries: 128, keys: 128, head_dim: 64,
              dtype: [fp16, fp32], layout: tt, mask: padding, grad: [none, all]}
  - {<<: *encoder, queries: 197, keys: 197, mask: none, form: fused}
  - {<<: *encoder, mask: bias, scale: 1, grad: none}
  - {<<: *encoder, queries: [1, 24], keys: 1500, mask: none, grad: none}
  # A dense mask of more than 2^32 elements
  - {op: attention, queries: 66560, keys: 66560, head_dim: 64, dtype: bf16, mask: causal_end}
known:  # docs/faults.md has these
  - case: "attention/*/grad=*"
    backend: cudnn
    label: NaN or infinity
    cudnn: "<9.20"
    reason: Gradients are NaN if keys % 128 = 64 and a query's scores are all far below zero.
  - &stride-0
    case: "attention/*/mask=*/form=expanded*"
    backend: efficient
    label: leaked keys
    torch: "<2.12"
    reason: The last query gets a wrong mask if K and V have stride 0 and queries % 32 = 1.
  - {<<: *stride-0, label: lost keys}
  - {<<: *stride-0, label: large errors}
  - {<<: *stride-0, label: NaN or infinity}
  - case: "attention/*x[0-9][0-9][0-9][0-9][0-9]*x[0-9][0-9][0-9][0-9][0-9]*x*/mask=*"
    backend: efficient
    label: large errors
    torch: "<2.12"
    reason: The last queries are wrong with a dense mask of more than 2^32 elements.
