# Llama 3.1 8B Instruct, tuned in full on Turkish legal questions, as newmindai published it.
#   treadle plan examples/qa-finetuning/full.yaml --devices 16
seed: 100
model:
  from: meta-llama/Llama-3.1-8B-Instruct
  # The sizes let `plan` work without the download.
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn: 14336
  vocab_size: 128256
  tie_embeddings: false
data:
  seq_len: 4096
  sources:
    legal: {hub: newmindai/euro_hpc-legal, config: all, split: train, kind: examples}
  test: {hub: newmindai/euro_hpc-legal, config: all, split: test, limit: 2000}
train:
  steps: 1000
  batch_size: 32  # The model card's global batch. At 32 on each of its 16 GPUs, it is 512.
  micro_batch_size: 4
  precision: bf16
  compile: false
  recompute_every: 1
  tf32: true
optimizer: {name: adamw, lr: 2e-5, weight_decay: 0.01}
schedule: {name: cosine, warmup_steps: 100, counts_from: 0}
checkpoint: {every: 500, keep: 5, keep_best: 1}
eval: {every: 10, max_rows: 500}
logging:
  every: 1
  wandb: {project: treadle}
  profile: {wait: 10, warmup: 0, active: 5}
