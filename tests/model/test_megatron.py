"""Checkpoints that megatron-core wrote on two tensor-parallel ranks, against its own logits."""

import argparse
import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

from support import megatron_writer
from support.imports import CANDIDATES, write_config
from support.models import our_logits
from support.needs import lacking
from support.tiny import tiny_recipe, write_corpus
from treadle import train
from treadle.errors import InputError
from treadle.formats.find import find_model
from treadle.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.xdist_group("megatron")
ITERATION = "iter_0000007"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if importlib.util.find_spec("megatron") is None:
        lacking("needs `pip install megatron-core`")
    out = tmp_path_factory.mktemp("megatron")
    command = [sys.executable, "-P", megatron_writer.__file__, out]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for name in megatron_writer.CASES:
        load_tokenizer("bytes").save(out / name)
    return out


@pytest.fixture
def copy(written, tmp_path):
    return shutil.copytree(written / "llama", tmp_path / "llama") / ITERATION


def assert_megatrons_logits(folder, saved):
    tokens, theirs = torch.load(saved)
    assert theirs.std() > 0.5
    torch.testing.assert_close(our_logits(folder, tokens, None), theirs, atol=2e-5, rtol=0)


def save_arguments(folder, **changes):
    arguments = argparse.Namespace(**megatron_writer.ARGUMENTS | changes)
    torch.save({"args": arguments}, folder / "common.pt")


@pytest.mark.parametrize("name", megatron_writer.CASES)
def test_the_logits_are_megatrons(written, name):
    assert_megatrons_logits(written / name, written / f"{name}.pt")


def test_an_iteration_can_be_named_and_read_in_boxes(written):
    model = find_model(written / "llama" / ITERATION)
    assert model.fingerprint() == find_model(written / "llama").fingerprint()
    assert (model.context, model.load_tokenizer().vocab_size) == (64, 257)
    weights, box = model.weights(), (slice(5, 20), slice(3, 9))
    for spec in model.shape.matrices():
        assert torch.equal(weights.read(spec.name, box), weights.read(spec.name)[box])


def test_without_arguments_a_config_gives_the_shape(written, copy):
    torch.save({}, copy / "common.pt")
    with pytest.raises(InputError, match=r"without Megatron-LM's arguments.*config\.json"):
        find_model(copy.parent)
    config = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
    config |= {"num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 4}
    config |= {"vocab_size": 258, "rms_norm_eps": 1e-3, "rope_theta": 500}
    (copy.parent / "config.json").write_text(json.dumps(config))
    assert_megatrons_logits(copy.parent, written / "llama.pt")


def test_a_latest_iteration_that_was_not_copied_is_named(tmp_path):
    (tmp_path / ITERATION).mkdir()
    (tmp_path / ITERATION / "__0_0.distcp").touch()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("9")
    with pytest.raises(InputError, match=f"names iter_0000009, which is not there.*{ITERATION}"):
        find_model(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("file", [".metadata", "common.pt"])
def test_a_pickle_that_names_another_class_is_refused(copy, tmp_path, file):
    other = MakesFolder(tmp_path / "ran")
    if file == "common.pt":
        save_arguments(copy, extra=other)
    else:
        metadata = pickle.loads((copy / file).read_bytes())
        metadata.planner_data = other
        (copy / file).write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=r"names 'posix\.mkdir'.*runs no code"):
        find_model(copy)
    assert not other.path.exists()


def test_a_chunk_that_is_no_plain_tensor_is_refused(copy, tmp_path):
    other = MakesFolder(tmp_path / "ran")
    torch.save(other, copy / "other.distcp")
    metadata = pickle.loads((copy / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path, place.offset = "other.distcp", 0
        place.length = (copy / "other.distcp").stat().st_size
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match="runs no code"):
        find_model(copy).float_type()
    assert not other.path.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalization": "LayerNorm"}, "normalization is LayerNorm"),
        ({"rotary_interleaved": True}, "rotary_interleaved is True"),
        ({"num_layers": 2}, "has size"),
        ({"add_qkv_bias": True}, "lacks the tensor decoder.layers.self_attention.linear_qkv.bias"),
        ({"untie_embeddings_and_output_weights": False}, "holds the tensor output_layer"),
    ],
)
def test_another_model_is_refused(copy, changes, message):
    save_arguments(copy, **changes)
    with pytest.raises(InputError, match=message):
        find_model(copy).fetch()


@pytest.mark.parametrize("file", [".metadata", "common.pt", "__1_0.distcp"])
def test_a_file_that_is_cut_short_or_missing_is_named(copy, file):
    os.truncate(copy / file, 200)
    with pytest.raises(InputError, match=f"{file}.*Copy or download it again"):
        find_model(copy).fetch()
    (copy / file).unlink()
    with pytest.raises(InputError, match=f"{file}|arguments"):
        find_model(copy).fetch()


def test_a_run_starts_from_it_with_the_recipes_tokenizer(written, copy, tmp_path):
    (copy.parent / "tokenizer.json").unlink()
    settings = {"model": {"from": str(copy.parent)}, "train.steps": 2, "optimizer.lr": 1e-12}
    train(tiny_recipe(tmp_path, settings), tmp_path / "run")
    assert_megatrons_logits(tmp_path / "run", written / "llama.pt")


@pytest.mark.acceptance
def test_an_imported_search_starts_from_it(cli, written, tmp_path):
    shared = {"pretrained_model_path": str(written / "llama"), "train_iters": 2}
    shared |= {"train_tokens": 128, "lr_warmup_iters": 1, "tokenizer_model": None}
    shared |= {"dataset_cluster_root": str(tmp_path / "indexed")}
    (tmp_path / "indexed").mkdir()
    for cluster in (1, 2, 10):
        write_corpus(tmp_path / "indexed" / f"cluster_{cluster}.jsonl", seed=cluster)
    file = write_config(tmp_path, [record | shared for record in CANDIDATES])
    target = write_corpus(tmp_path / "target.jsonl", documents=8, seed=3)
    sizes = [f"targets={{text: {target}}}", "budget=10K", "rounds=[5]", "confirm.seeds=[1,2]"]
    assert cli("import", file, *sizes, "--out", tmp_path / "i").code == 0
    done = cli("mix", "search", tmp_path / "i" / "search.yaml", "--out", tmp_path / "s", "--json")
    assert done.json["runs"] == 5
