# full.yaml for two cores. The text target comes from `email` and `http`, and the benchmark from
# `facts`, so a good mixture favours those. It needs the extra mix, and base.yaml's run.
#   treadle mix search examples/mixture-search/small.yaml --out runs/search
recipe:
  model: {from: ../data/base}
  data:
    seq_len: 128
    sources:
      asyncio: ../data/text/asyncio.jsonl
      email: ../data/text/email.jsonl
      http: ../data/text/http.jsonl
      xml: ../data/text/xml.jsonl
      facts: ../data/facts.jsonl
  train: {steps: 40, batch_size: 8, precision: bf16, compile: false}
  optimizer: {name: adamw, lr: 2e-3}
  schedule: {name: cosine, warmup_fraction: 0.01, min_ratio: 0.1, counts_from: 0}
targets:
  code: ../data/target.jsonl
  modules: {task: simpleqa_wiki_nll=../data/evals/simpleqa_wiki.jsonl, weight: 0.1}
budget: 300K
rounds: [16, 8, 4]
