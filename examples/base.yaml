# The model that the small continued-pretraining and mixture-search examples start from.
#   python examples/prepare.py
#   treadle train examples/base.yaml --out examples/data/base
model: {width: 64, layers: 2, heads: 4, kv_heads: 2, ffn: 192, tie_embeddings: false}
tokenizer: ./data/tokenizer
data:
  seq_len: 128
  sources: {code: data/text}
train: {steps: 400, batch_size: 16, compile: false}
