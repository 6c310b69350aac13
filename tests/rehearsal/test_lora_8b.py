"""LoRA on Llama 3 8B, on the cards that people have at home."""

import json
import math

import pytest
import torch
from sitecustomize import waits

import treadle
from support import questions
from support.models import write_tiny_model
from support.tiny import tiny_recipe
from treadle.formats.find import find_model
from treadle.run_folder import RunFolder
from treadle.training import choices

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
FOR_THE_DRIVER = 600_000_000  # The CUDA context, which the allocator does not count.


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its weights are a hole in a sparse file."""
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    questions.chat_tokenizer(None).save(folder)
    entries, end = {}, 0
    for name, size in find_model(folder).shape.tensors().items():
        start, end = end, end + 2 * math.prod(size)
        entries[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


@pytest.mark.cards(80)
@pytest.mark.parametrize(("gigabytes", "setting"), [(24, "lora.rank=16"), (12, "lora.base=nf4")])
def test_it_fits_with_no_other_setting(
    tmp_path, cli, llama, monkeypatch, request, gigabytes, setting
):
    """The rows of the chat's tokens are untrained, as in the real base model, so they train too."""
    memory, total = gigabytes * 10**9, torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(choices, "_memory_bytes", lambda _: memory)
    torch.cuda.set_per_process_memory_fraction((memory - FOR_THE_DRIVER) / total)
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    rows = [(f"{n}?", "Yes" + "!" * 1980) for n in range(20)]
    file, run = questions.write_csv(tmp_path / "qa.csv", rows), RunFolder(tmp_path / "run")
    stopped = cli("finetune", llama, file, setting, "--out", run.path, "--stop-at", 2)
    assert stopped.code == 75, stopped.err
    assert "seq_len: 2048" in run.recipe.read_text()
    assert "also trains the rows" in stopped.err
    assert "memory ran out" not in stopped.err, "the plan must hold without a second try"
    size = sum(file.stat().st_size for file in run.checkpoint(2).rglob("*"))
    peak = torch.cuda.max_memory_allocated()
    print(f"{setting}: {peak / 1e9:.2f} GB at the peak, a checkpoint of {size / 1e9:.2f} GB")
    assert size < 10**9


@pytest.mark.parametrize(
    "compiles",
    [
        pytest.param(False, marks=pytest.mark.cards(75)),
        pytest.param(True, marks=pytest.mark.cards(80)),
    ],
)
def test_nf4_never_makes_the_host_wait(tmp_path, compiles):
    class Count(treadle.Hook):
        so_far = []

        def on_step(self, report):
            self.so_far.append(waits())

    base = write_tiny_model(tmp_path / "base", shape={"layers": 1})
    changes = {"model": {"from": str(base)}, "lora": {"base": "nf4", "rows": [97]}}
    changes |= {"train.precision": "auto", "train.compile": compiles, "logging.every": 100}
    result = treadle.train(tiny_recipe(tmp_path, changes), tmp_path / "run", hooks=[Count()])
    assert (result.hardware["device"], result.hardware["compile"]) == ("cuda", compiles)
    assert Count.so_far[2] == Count.so_far[7]
