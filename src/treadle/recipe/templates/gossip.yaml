# Eight workers that keep their own weights and average with one peer at each step.
# They are packed onto one device, or spread by --nproc or --slurm, with the same result.
model: {width: 320, layers: 8}

tokenizer: ./tokenizer

data:
  sources:
    text: {path: ./data}

train: {tokens_per_parameter: 20, batch_size: 128}   # 16 sequences for each worker

gossip: {workers: 8, topology: one_peer_exponential, scheme: awc}
