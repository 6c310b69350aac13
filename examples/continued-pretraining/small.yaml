# full.yaml for two cores: a tiny model studies which module defines what, beside source code.
# Float8 is emulated. It needs the extras float8 and tensorboard, a C++ compiler, and base.yaml's run.
#   treadle train examples/continued-pretraining/small.yaml --out runs/continued
model: {from: ../data/base, rope_scaling: none}
data:
  seq_len: 128
  bos: true
  document_masking: true
  sources:
    facts: {path: ../data/facts.jsonl, weight: 94.4}
    asyncio: {path: ../data/text/asyncio.jsonl, weight: 55}
    email: {path: ../data/text/email.jsonl, weight: 27}
    xml: {path: ../data/text/xml.jsonl, weight: 10}
    unittest: {path: ../data/text/unittest.jsonl, weight: 1}
    logging: {path: ../data/text/logging.jsonl, weight: 0.7}
    importlib: {path: ../data/text/importlib.jsonl, weight: 0.4}
    http: {path: ../data/text/http.jsonl, weight: 0.3}
train:
  steps: 300
  batch_size: 8
  precision: bf16
  compile: true
  activation_memory_budget: 0.99
  tf32: true
optimizer:
  name: adamw
  lr: 3e-3
  weight_decay: 0.1
  decayed: [matrices, embedding, head, norms, biases]
schedule: {name: cosine, warmup_steps: 20, min_ratio: 0.01, counts_from: 0}
float8: {recipe: rowwise_with_gw_hp, power_of_two_scales: false}
checkpoint: {every: 150, keep: 1, keep_every: 150}
eval:
  every: 150
  tasks:  # Generated questions in the benchmarks' layouts, not the benchmarks.
    - hellaswag=../data/evals/hellaswag.jsonl
    - {name: nq, path: ../data/evals/nq.jsonl, shots: 2}
    - {name: simpleqa_wiki, path: ../data/evals/simpleqa_wiki.jsonl, shots: 2}
    - {name: simpleqa_wiki_nll, path: ../data/evals/simpleqa_wiki.jsonl, shots: 2}
  separate: true
logging: {tensorboard: true, slow_step: 10}
