# full.yaml for two cores, on Python's source.
#   treadle train examples/low-bit-pretraining/small.yaml --out runs/low-bit
seed: 6198
model:
  width: 128
  layers: 3
  heads: 2
  ffn: 384
  vocab_size: 1024
  tie_embeddings: false
  init: {name: mitchell}
tokenizer: ../data/tokenizer
data:
  seq_len: 128
  eos_id: 1000  # One past the tokenizer's last id.
  sources: {code: ../data/tokens}
train: {steps: 400, batch_size: 16, precision: bf16, compile: false, max_bad_steps: 1}
optimizer: {name: adamw, lr: 3e-3, eps: 1e-5, weight_decay: 0.1, decayed: [matrices, head]}
schedule: {name: cosine, warmup_steps: 20, warmup_from: 0.1, min_ratio: 0.1}
quantize: {levels: 17, fused: true}
parallel: {reshard_after_forward: false}
checkpoint: {every: 100, keep: 4, keep_every: 200}
eval: {every: 100}
logging: {every: 1}
