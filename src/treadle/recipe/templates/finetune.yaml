# Fine-tune on questions and answers. `treadle finetune MODEL FILE` needs no recipe at all.
model: {from: HuggingFaceTB/SmolLM2-135M-Instruct}

data:
  sources:
    questions: {path: ./questions.csv}   # `treadle inspect` shows how it is read
  validation_fraction: 0.1

train:
  epochs: 3
  batch_size: 16             # examples in one update
  final_model: best          # the weights with the lowest validation loss

eval: {every: 50}
# lora: {rank: 16}           # trains far fewer values, in far less memory
