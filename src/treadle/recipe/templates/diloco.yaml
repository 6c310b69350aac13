# Four workers that train alone for 30 steps, then exchange their progress in four bits a value.
# One device packs them, --nproc 4 gives each a process, and --nproc 8 shards each over two.
model: {width: 320, layers: 8}

tokenizer: ./tokenizer

data:
  sources:
    text: {path: ./data}

train: {tokens_per_parameter: 20, batch_size: 128}   # 32 sequences for each worker

diloco: {workers: 4, every: 30}
