"""Models that treadle has trained, in the other runtimes."""

import json
from dataclasses import replace

import pytest

from support.models import (
    FAMILIES,
    gap_to_transformers,
    llama_cpp_reply,
    need_llama_cpp,
    small_bpe,
    verified_gguf,
    write_published_model,
    write_tiny_model,
)
from support.paths import reference
from support.tiny import tiny_recipe
from treadle.errors import CheckpointError, InputError
from treadle.formats.export import export
from treadle.formats.find import find_model
from treadle.formats.verification import SAMPLE_TEXT
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder
from treadle.text.bpe import learn_bpe
from treadle.training.run import train

EMBEDDING = "model.embed_tokens.weight"
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def read(model, name):
    return find_model(model).weights().read(name)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_our_logits_after_training_and_export(tmp_path, family):
    """Seen in other trainers: an export pairs the wrong rotary dimensions."""
    base, run = write_published_model(tmp_path / "base", family), tmp_path / "run"
    values = tiny_recipe(tmp_path, ["train.steps=3"]).model_dump(by_alias=True, exclude_unset=True)
    train(Recipe.from_dict(values | {"model": {"from": str(base)}}), run)
    assert not read(run, QUERIES).equal(read(base, QUERIES))
    checkpoint = find_model(run).checkpoint
    out = export(checkpoint, tmp_path / "out").path
    for folder in (out, run / "model"):
        assert gap_to_transformers(checkpoint, folder) < 1e-4
        assert json.loads((folder / "config.json").read_text())["model_type"] == FAMILIES[family][0]
        assert find_model(folder).context == find_model(base).context


def test_a_tie_survives_training_resuming_and_export(tmp_path):
    """Seen in other trainers: an export of tied embeddings holds an untrained head."""
    import transformers

    recipe, run = tiny_recipe(tmp_path, ["model.tie_embeddings=true"]), tmp_path / "run"
    train(recipe, run, stop_at=4)
    halfway = read(run, EMBEDDING)
    train(recipe, run)
    out = export(run, tmp_path / "out").path
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not model.lm_head.weight.equal(halfway)
    assert gap_to_transformers(run / "checkpoints/step-12", out) < 1e-4


def test_a_run_stands_for_its_newest_checkpoint_until_it_finishes(cli, tmp_path):
    run = tmp_path / "run"
    train(tiny_recipe(tmp_path), run, stop_at=4)
    checkpoint = run / "checkpoints/step-4"
    assert find_model(run).checkpoint == checkpoint
    assert (
        cli("generate", run, "the", "--json").json
        == cli("generate", checkpoint, "the", "--json").json
    )
    with pytest.raises(InputError, match="has checkpoints at steps 4"):
        find_model(run / "checkpoints/step-5")
    (file,) = find_model(run).fetch()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(CheckpointError, match="step-4 is damaged"):
        export(run, tmp_path / "out")


def test_a_finished_run_names_the_checkpoint_that_its_model_came_from(tmp_path):
    run = RunFolder(tmp_path / "run")
    result = train(tiny_recipe(tmp_path, ["train.steps=4", "checkpoint.keep_at=[2]"]), run.path)
    assert find_model(run.path).checkpoint == run.checkpoint(4)
    run.write_result(replace(result, model_step=2))
    assert find_model(run.path).checkpoint == run.checkpoint(2)


@pytest.mark.parametrize("levels", [3, 17])
def test_a_few_level_run_and_its_checkpoint_export_the_same_exact_weights(tmp_path, levels):
    run = tmp_path / "run"
    train(tiny_recipe(tmp_path, [f"quantize.levels={levels}", "train.steps=4"]), run)
    assert read(run, QUERIES).equal(read(run / "checkpoints/step-4", QUERIES))
    assert len(read(run, QUERIES).unique()) <= levels
    for source in (run, run / "checkpoints/step-4"):
        done = export(source, tmp_path / "m.gguf", format="gguf", verify=True)
        assert (done.type, done.verification.figures["max_weight_difference"]) == (
            "tq1_0" if levels == 3 else "q5_0",
            0,
        )


def train_on_a_novel(folder, levels, *, steps, layers, vocab_size):
    """A grouped-query model with its own tokenizer, and text from another novel."""
    novel = reference("data/text/emma.txt")
    learn_bpe([novel.read_text()], vocab_size).save(folder / "tokenizer")
    values = {
        "model": {"width": 256, "layers": layers, "heads": 4, "kv_heads": 2, "ffn": 512},
        "tokenizer": str(folder / "tokenizer"),
        "data": {"seq_len": 128, "sources": {"novel": {"path": str(novel)}}},
        "train": {"steps": steps, "batch_size": 8, "compile": False},
        "logging": {"samples": 0, "report": False},
        "quantize": {"levels": levels},
    }
    train(Recipe.from_dict(values), folder / "run")
    return folder / "run", reference("data/text/prideprejudice.txt").read_text()


@pytest.mark.parametrize(("levels", "bits"), [(17, 5.5), (3, 1.6875)])
@pytest.mark.parametrize(
    ("size", "characters"),
    [
        pytest.param(
            {"steps": 20, "layers": 1, "vocab_size": 512}, 5000, marks=pytest.mark.external
        ),
        pytest.param(
            {"steps": 300, "layers": 2, "vocab_size": 2048}, 60_000, marks=pytest.mark.acceptance
        ),
    ],
    ids=["miniature", "full"],
)
def test_a_trained_few_level_model_has_our_perplexity(tmp_path, levels, bits, size, characters):
    """Seen in other trainers: an export pairs the wrong rotary dimensions."""
    need_llama_cpp()
    run, text = train_on_a_novel(tmp_path, levels, **size)
    assert export(run, tmp_path / "m.gguf", format="gguf").bits_per_weight == bits
    figures = verified_gguf(run, tmp_path / "m.gguf", verify_text=text[:characters])
    print(levels, figures)
    assert figures["max_weight_difference"] == 0
    assert figures["perplexity_llama_cpp"] == pytest.approx(figures["perplexity"], rel=0.01)
    verified_gguf(run, tmp_path / "m.gguf")  # The built-in text has nine more languages.


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_smollm2_has_our_perplexity(tmp_path, kind):
    # The quantized kernels of conda-forge's build are slow, so they get the short text.
    text = reference("data/text/emma.txt").read_text()[:9000] if kind == "f16" else SAMPLE_TEXT
    name = "HuggingFaceTB/SmolLM2-135M"
    figures = verified_gguf(name, tmp_path / "m.gguf", type=kind, verify_text=text)
    print(kind, figures)
    ours = figures["perplexity_exported" if kind == "q4_0" else "perplexity"]
    assert figures["perplexity_llama_cpp"] == pytest.approx(ours, rel=0.01)


@pytest.mark.external
def test_a_fine_tuned_base_model_answers_and_stops_in_llama_cpp(cli, tmp_path):
    """Seen in other trainers: the end of an answer is not trained on, so replies go on."""
    need_llama_cpp()
    base = write_tiny_model(tmp_path / "base", small_bpe())
    rows = "".join(f"Who is {number}?,The weaver.\n" for number in range(40))
    (tmp_path / "questions.csv").write_text(f"question,answer\n{rows}")
    settings = ("train.steps=40", "train.batch_size=4", "optimizer.lr=1e-2", "logging.report=false")
    run = tmp_path / "run"
    assert cli("finetune", base, tmp_path / "questions.csv", *settings, "--out", run).code == 0
    out = export(run, tmp_path / "m.gguf", format="gguf", type="q4_0").path
    assert llama_cpp_reply(out, "Who is 7?") == "The weaver."
