# CLIMB over the 20 clusters of ClimbMix-Ja: 112 proxies of 2B tokens choose a mixture for 100B.
# The first round is sampled here. `treadle import` of a candidate list gives that list instead.
#   treadle mix search examples/mixture-search/full.yaml --out runs/climb --slurm --gpus 4
recipe:
  model: {from: /models/climb-proxy-350m}  # NVIDIA's proxy, exported to a Hugging Face folder.
  tokenizer: /models/llama2/tokenizer.model
  data:
    seq_len: 1024
    sources:  # Megatron's .bin and .idx files.
      cluster_1: /data/climbmix-ja/indexed/1
      cluster_2: /data/climbmix-ja/indexed/2
      cluster_3: /data/climbmix-ja/indexed/3
      cluster_4: /data/climbmix-ja/indexed/4
      cluster_5: /data/climbmix-ja/indexed/5
      cluster_6: /data/climbmix-ja/indexed/6
      cluster_7: /data/climbmix-ja/indexed/7
      cluster_8: /data/climbmix-ja/indexed/8
      cluster_9: /data/climbmix-ja/indexed/9
      cluster_10: /data/climbmix-ja/indexed/10
      cluster_11: /data/climbmix-ja/indexed/11
      cluster_12: /data/climbmix-ja/indexed/12
      cluster_13: /data/climbmix-ja/indexed/13
      cluster_14: /data/climbmix-ja/indexed/14
      cluster_15: /data/climbmix-ja/indexed/15
      cluster_16: /data/climbmix-ja/indexed/16
      cluster_17: /data/climbmix-ja/indexed/17
      cluster_18: /data/climbmix-ja/indexed/18
      cluster_19: /data/climbmix-ja/indexed/19
      cluster_20: /data/climbmix-ja/indexed/20
  train: {steps: 6500, batch_size: 304, micro_batch_size: 76, precision: bf16}
  optimizer: {name: adamw, lr: 7.5e-4}
  schedule: {name: cosine, warmup_fraction: 0.01, min_ratio: 0.1, counts_from: 0}
targets:
  piqa: {task: piqa}
  arc_easy: {task: arc_easy}
  hellaswag: {task: hellaswag}
budget: 100B
rounds: [64, 32, 16]
