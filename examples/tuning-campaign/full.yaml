# The gossip campaign of WangZesen/tiny-llm: eight workers train a 20M model on C4, and each
# horizon continues from the last. Its twin without gossip adds these overrides:
#   gossip=null 'grid.optimizer.lr=[8e-3,6e-3,4e-3,3e-3,2e-3]'
#   treadle campaign run examples/tuning-campaign/full.yaml --out runs/tuning --slurm --gpus 1
recipe:
  model: {width: 320, layers: 8, heads: 5, ffn: 896, vocab_size: 32000}
  tokenizer: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
  tokenizer_revision: 59f6f375b26bde864a6ca194a9a3044570490064
  data:
    seq_len: 1024
    sources:
      c4: {hub: allenai/c4, config: en, limit: 9M}  # Documents enough for the longest horizon.
    validation: {hub: allenai/c4, config: en, split: validation}
  train: {batch_size: 128, precision: bf16, compile: true, max_bad_steps: 1}
  optimizer: {name: adamw, weight_decay: 0.1}
  schedule: {name: wsd, warmup_steps: 312, decay_fraction: 0.1, reaches_zero: true}
  gossip: {workers: 8, topology: one_peer_exponential, scheme: awc}
  eval: {every: 78, max_rows: 1024}
  logging: {every: 20}
grid:
  optimizer.lr: [1e-2, 8e-3, 6e-3, 4e-3, 3e-3, 2e-3]
  optimizer.beta1: [0.9, 0.95]
  optimizer.beta2: [0.9, 0.98, 0.999]
seeds: [42, 43, 44]
horizons: {tokens_per_parameter: [20, 40, 80, 120, 160]}
branch_every: {tokens_per_parameter: 0.5}
policy: lr_ceiling  # `race` finds the same winners for much less.
pilot: {optimizer.lr: 4e-3, optimizer.beta1: 0.9, optimizer.beta2: 0.98}
jobs: 48
disk: {reserve_gib: 20, job_gib: 8}
retention: contenders
