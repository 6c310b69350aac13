"""A file of a trainer without an importer is named, and not called invalid."""

import pytest

FILES = {
    "axolotl": """base_model: a/b
adapter: qlora
datasets:
  - path: c/d
    type: alpaca
output_dir: ./out
sequence_len: 2048
gradient_accumulation_steps: 4
learning_rate: 0.0002
""",
    "LLaMA-Factory": """### model
model_name_or_path: a/b
stage: sft
finetuning_type: lora
template: llama3
output_dir: saves
learning_rate: 1.0e-4
""",
    "litgpt": """checkpoint_dir: checkpoints/a/b
out_dir: out
train:
  global_batch_size: 8
  lr_warmup_steps: 10
eval:
  max_iters: 100
""",
    "torchtitan": """[job]
dump_folder = "./outputs"

[model]
name = "llama3"
flavor = "8B"
""",
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_named_however_it_was_pasted(cli, tmp_path, name):
    file, text = tmp_path / "config", FILES[name]
    for saved in (text, text.replace("\n", "\r\n"), f"```yaml\n{text}```\n"):
        file.write_bytes(saved.encode())
        for command in (["plan", file], ["import", file, "--out", tmp_path / "out"]):
            refusal = cli(*command)
            assert (refusal.code, f"is a file of {name} " in refusal.err) == (2, True), refusal.err
