# full.yaml for two cores: SmolLM2 learns to name the module that defines a function.
# It downloads the model (270 MB), and needs the extra wandb, but no account.
#   treadle train examples/qa-finetuning/small.yaml --out runs/qa
seed: 100
model: {from: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  seq_len: 256
  sources:
    modules: {path: ../data/questions.csv, kind: examples}
  test: {path: ../data/questions-test.csv, limit: 20}
train:
  steps: 20
  batch_size: 8
  micro_batch_size: 4
  precision: bf16
  compile: false
  recompute_every: 1
  tf32: true
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01}
schedule: {name: cosine, warmup_steps: 2, counts_from: 0}
checkpoint: {every: 20, keep: 1, keep_best: 1}
eval: {every: 10, max_rows: 16}
logging:
  every: 1
  wandb: {mode: offline}
  profile: {wait: 2, warmup: 0, active: 1}
