# A 1.1B model in OLMo's style whose matrices take 17 values, on 315B tokens of SlimPajama.
# The original ran on 512 GPUs; the batch is the same on any number.
#   treadle plan examples/low-bit-pretraining/full.yaml --devices 512
seed: 6198
model:
  width: 1792
  layers: 24
  heads: 28
  ffn: 5120
  vocab_size: 50304
  tie_embeddings: false
  init: {name: mitchell}
tokenizer: /data/slimpajama/tokenizer.json  # GPT-NeoX's, with 50,277 tokens.
data:
  seq_len: 2048
  eos_id: 50277  # One past the tokenizer's last id.
  sources: {slimpajama: /data/slimpajama/train}  # .npy files of uint16, without a header.
train: {steps: 150000, batch_size: 1024, precision: bf16, compile: false, max_bad_steps: 1}
optimizer: {name: adamw, lr: 2.8e-4, eps: 1e-5, weight_decay: 0.1, decayed: [matrices, head]}
schedule: {name: cosine, warmup_steps: 375, warmup_from: 0.1, min_ratio: 0.1}
quantize: {levels: 17, fused: true}  # The spacing of the levels is treadle's own proposal.
parallel: {reshard_after_forward: false}
checkpoint: {every: 500, keep: 4, keep_every: 10000}
eval: {every: 500}
logging: {every: 1}
