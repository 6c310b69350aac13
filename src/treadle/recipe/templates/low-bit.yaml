# Pretrain with 17-valued weights, which `treadle export --format gguf` ships exactly.
model: {width: 512, layers: 8, ffn: 1536}   # GGUF's ternary blocks want multiples of 256

tokenizer: ./tokenizer

data:
  sources:
    text: {path: ./data}

train: {tokens_per_parameter: 20, batch_size: 32}

quantize: {levels: 17}       # 3 is ternary
