# Pretrain a 20M-parameter model from scratch. `treadle plan` says what it will cost.
model: {width: 320, layers: 8}

# A folder from `treadle tokenizer`, a hub id, or `bytes`.
tokenizer: ./tokenizer

data:
  seq_len: 1024
  sources:
    # Text files, JSONL, Parquet or token files. Paths are relative to this file.
    text: {path: ./data}

train:
  tokens_per_parameter: 20   # or steps, tokens or epochs
  batch_size: 32             # sequences in one update, over all devices
