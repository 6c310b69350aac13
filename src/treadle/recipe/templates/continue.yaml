# Continue a published model on new text, with general text mixed in against forgetting.
model: {from: HuggingFaceTB/SmolLM2-135M}

data:
  seq_len: 1024
  document_masking: true
  sources:
    new: {path: ./new-text, weight: 3}
    general: {path: ./general-text, weight: 1}

train:
  tokens: 10M
  batch_size: 16             # sequences in one update, over all devices

optimizer: {lr: 1e-4}
