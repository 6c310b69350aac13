# Llama 3.1 8B studies text generated from Wikipedia (Active Reading), beside as much ordinary
# pretraining text. The original ran on 512 GPUs; the batch is the same on any number.
#   treadle plan examples/continued-pretraining/full.yaml --devices 512
model:
  from: meta-llama/Llama-3.1-8B
  # The sizes let `plan` work without the download.
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  ffn: 14336
  vocab_size: 128256
  tie_embeddings: false
  rope_theta: 500000
  rope_scaling: none  # As in the original, although the base model has it.
data:
  seq_len: 4096
  bos: true
  document_masking: true
  sources:  # Folders of JSONL. The weights are shares of the tokens.
    active_reading: {path: /data/active-reading, weight: 94.4}
    dclm: {path: /data/dclm, weight: 55}
    github: {path: /data/github, weight: 27}
    common_crawl: {path: /data/common-crawl, weight: 10}
    wikipedia: {path: /data/wikipedia, weight: 1}
    stackexchange: {path: /data/stackexchange, weight: 0.7}
    arxiv: {path: /data/arxiv, weight: 0.4}
    books: {path: /data/books, weight: 0.3}
train:
  steps: 1M
  batch_size: 2048
  precision: bf16
  compile: true
  activation_memory_budget: 0.99
  tf32: true
optimizer:
  name: adamw
  lr: 1.5e-4
  weight_decay: 0.1
  decayed: [matrices, embedding, head, norms, biases]
schedule: {name: cosine, warmup_steps: 2000, min_ratio: 0.01, counts_from: 0}
float8: {recipe: rowwise_with_gw_hp, power_of_two_scales: false}
checkpoint: {every: 8000, keep: 1, keep_every: 8000}
eval:
  every: 8000
  tasks: [hellaswag, nq, simpleqa_wiki, simpleqa_wiki_nll]
  separate: true
logging: {tensorboard: true, slow_step: 10}
