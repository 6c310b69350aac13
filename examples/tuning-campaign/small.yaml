# full.yaml for two cores, on Python's source. Add gossip=null for the twin without gossip.
#   treadle campaign run examples/tuning-campaign/small.yaml --out runs/tuning
recipe:
  model: {width: 32, layers: 2, heads: 2, ffn: 96}
  tokenizer: bytes
  data:
    seq_len: 64
    sources: {code: ../data/text}
  train: {batch_size: 16, precision: bf16, max_bad_steps: 1}  # Too short to repay compiling.
  optimizer: {name: adamw, weight_decay: 0.1}
  schedule: {name: wsd, warmup_steps: 10, decay_fraction: 0.1, reaches_zero: true}
  gossip: {workers: 8, topology: one_peer_exponential, scheme: awc}
  eval: {every: 50, max_rows: 32}
  logging: {every: 20}
grid:
  optimizer.lr: [4e-2, 1e-2, 3e-3]
  optimizer.beta2: [0.9, 0.999]
seeds: [42, 43]
horizons: {tokens_per_parameter: [2, 4, 8]}
branch_every: {tokens_per_parameter: 0.5}
policy: lr_ceiling
pilot: {optimizer.lr: 1e-2, optimizer.beta2: 0.9}
jobs: 2
disk: {reserve_gib: 0.1}
retention: contenders
