"""Each family against transformers and llama.cpp, past its window and its original context."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import treadle
from support.families import (
    CASES,
    GGUF_CASES,
    family_config,
    save_randomized,
    their_model,
    write_family,
)
from support.models import edit_json, verified_gguf, write_tiny_model
from support.tiny import tiny_recipe
from treadle.architecture.families import FAMILIES
from treadle.errors import InputError
from treadle.evals.batching import Batcher
from treadle.evals.likelihood import continuation_likelihoods
from treadle.formats.export import export
from treadle.formats.find import find_model
from treadle.formats.gguf.verify import verify_gguf
from treadle.formats.verification import SAMPLE_TEXT
from treadle.model.attention import Cache
from treadle.model.loss import Targets

TOKENS = torch.randint(256, (2, 48), generator=torch.Generator().manual_seed(0))


def ours(folder):
    return treadle.load(folder, "cpu", "fp32").model


def logits(model, *arguments):
    return model.logits(model.hidden(*arguments))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def tuned(base, run, changes):
    sizes = {"model": {"from": str(base)}, "tokenizer": None, "data.seq_len": 48, "train.steps": 2}
    recipe = tiny_recipe(base.parent, sizes | {"schedule.warmup_steps": 1}).with_overrides(changes)
    treadle.train(recipe.with_overrides({"train.kernels": "plain"}), run)
    return run


@pytest.fixture(scope="module", params=CASES)
def published(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family") / "base"
    return folder, write_family(folder, request.param)


def test_logits_and_gradients_are_those_of_transformers(published, tmp_path):
    folder, theirs = published
    model, targets = ours(folder).requires_grad_(), TOKENS.roll(-1, 1)
    expected = theirs(TOKENS).logits
    assert_close(logits(model, TOKENS), expected)
    F.cross_entropy(expected.flatten(0, 1), targets.flatten()).backward()
    (model(TOKENS, None, Targets.of(targets.numpy())).sum() / targets.numel()).backward()
    gradients = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    holder = copy.deepcopy(theirs)
    for name, parameter in holder.named_parameters():
        parameter.data = gradients[name]
    holder.save_pretrained(tmp_path)  # In memory, transformers has other names and layouts.
    stored = find_model(tmp_path).weights()
    for name, parameter in model.named_parameters():
        found, wanted = parameter.grad, stored.read(name)
        assert (found - wanted).abs().max() <= 1e-4 * min(1, max(wanted.abs().max(), 1e-3)), name


@torch.no_grad()
def test_a_cache_documents_and_shared_contexts_change_nothing(published):
    folder, theirs = published
    model, expected, cache = ours(folder), theirs(TOKENS).logits, Cache(2, 48)
    pieces = TOKENS.split([5, 1, 1, 1, 1, 20, 1, 18], dim=1)
    states, start = [], 0
    for piece in pieces:
        positions = cache.admit(piece, 0, [start] * 2, [48] * 2)
        states.append(model.hidden_under(partial(cache.mask, model.dtype), piece, positions, cache))
        start += piece.shape[1]
    assert_close(model.logits(torch.cat(states, 1)), expected)

    packed, documents = TOKENS.view(1, -1), torch.arange(96)[None] // 48
    assert_close(logits(model, packed, documents).view(expected.shape), expected)

    context, endings = TOKENS[0, :38].tolist(), TOKENS[:, 38:]
    (found,) = continuation_likelihoods(model, [(context, endings.tolist())], 128, Batcher(999))
    rows = torch.cat([TOKENS[:1, :38].expand(2, -1), endings], dim=1)
    losses = F.cross_entropy(theirs(rows).logits[:, 37:-1].mT, endings, reduction="none")
    assert [each.log_probability for each in found] == pytest.approx(
        (-losses.sum(1)).tolist(), abs=1e-3
    )


@pytest.mark.parametrize("changes", [{"optimizer.name": "muon"}, {"lora.rank": 2}], ids=str)
def test_a_trained_model_goes_back_to_its_family(published, changes, tmp_path):
    folder, base = published
    run = tuned(folder, tmp_path / "run", changes)
    theirs = their_model(export(run, tmp_path / "out").path)
    expected = logits(ours(run / "checkpoints/step-2"), TOKENS)
    assert type(theirs) is type(base)
    assert_close(theirs(TOKENS).logits, expected)
    assert (expected - base(TOKENS).logits).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("name", "changes", "model_type"),
    [
        ("qwen2", {"rope_scaling": {"name": "yarn", "factor": 4}}, "qwen2"),
        ("gemma3_text", {"rope_scaling": {"name": "yarn"}, "window.size": 9}, "gemma3_text"),
        ("olmo2", {"rope_scaling": "none", "window": {"size": 9, "pattern": "SL"}}, "olmo3"),
        ("qwen3", {"rope_scaling": {"name": "linear", "factor": 2}, "window": "none"}, "qwen3"),
        ("llama", {"window": {"size": 9}}, "smollm3"),
    ],
)
def test_a_recipe_may_change_the_scaling_and_the_window(tmp_path, name, changes, model_type):
    write_family(tmp_path / "base", name)
    before = find_model(tmp_path / "base").shape
    keys = {f"model.{key}": value for key, value in changes.items()}
    run = tuned(tmp_path / "base", tmp_path / "run", keys | {"data.seq_len": 160})
    theirs, model = their_model(run / "model"), ours(run / "checkpoints/step-2")
    assert (theirs.config.model_type, theirs.config.max_position_embeddings) == (model_type, 160)
    tokens = TOKENS.repeat(1, 3)
    assert_close(theirs(tokens).logits, logits(model, tokens))
    assert not model.shape.computes_as(before)
    if name in ("qwen2", "gemma3_text"):
        assert model.shape.rope_scaling.original_context == 128
        assert model.shape.window.pattern == before.window.pattern


def test_the_text_of_a_multimodal_gemma_is_read_alone(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=family_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    whole = save_randomized(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "m")
    expected = whole(TOKENS).logits
    assert_close(logits(ours(tmp_path / "m"), TOKENS), expected)
    text = their_model(export(tmp_path / "m", tmp_path / "out").path)
    assert_close(text(TOKENS).logits, expected)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_key_that_is_left_out_has_transformers_default(tmp_path, model_type):
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    config.save_pretrained(tmp_path)
    whole = find_model(tmp_path)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    stated = {key: getattr(config, key) for key in ("model_type", "vocab_size", *sizes)}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    assert (find_model(tmp_path).shape, find_model(tmp_path).context) == (
        whole.shape,
        whole.context,
    )
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert whole.shape.parameters == theirs.num_parameters()


def test_a_shape_of_no_family_trains_and_loads_and_is_not_exported(tmp_path, capsys):
    options = {"model.norm_placement": "after", "model.sinks": True, "train.steps": 2}
    treadle.train(tiny_recipe(tmp_path, options), tmp_path / "run")
    assert "Only treadle will run" in capsys.readouterr().err
    expected = logits(ours(tmp_path / "run/checkpoints/step-2"), TOKENS)
    assert logits(ours(tmp_path / "run/model"), TOKENS).equal(expected)
    for kind in ("hf", "gguf"):
        with pytest.raises(InputError, match=r"No family .* norm_placement, sinks"):
            export(tmp_path / "run", tmp_path / "out", format=kind)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 9}, "attn_logit_softcapping"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": "x"}, "query_pre_attn_scalar"),
        ({"model_type": "olmo3"}, "transformers 4 and 5 disagree"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn", "factor": 2}}, "long_factor"),
        ({"model_type": "granite", "logits_scaling": 0}, "logit_divisor"),
    ],
)
def test_what_a_family_leaves_in_doubt_is_refused(tmp_path, changes, named):
    folder = write_tiny_model(tmp_path / "m")
    edit_json(folder / "config.json", architectures=None, **changes)
    with pytest.raises(InputError, match=named):
        find_model(folder)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("llama", "activation, or with a YaRN"),
        ("gemma2", "attention_multiplier.*untied head.*window.pattern"),
        ("olmo3", "window.rope_theta"),
        ("smollm3", "rope_pattern"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, name, named):
    write_family(tmp_path / "m", name)
    with pytest.raises(InputError, match=named):
        export(tmp_path / "m", tmp_path / "m.gguf", format="gguf")


@pytest.mark.external
@pytest.mark.parametrize("name", GGUF_CASES)
def test_llama_cpp_runs_each_family(tmp_path, name):
    write_family(tmp_path / "m", name, GGUF_CASES)
    figures = verified_gguf(tmp_path / "m", tmp_path / "m.gguf", verify_text=SAMPLE_TEXT[:400])
    assert figures["perplexity_llama_cpp"] == pytest.approx(figures["perplexity"], rel=0.01)
    assert figures["kl_divergence"] < 1e-4


@pytest.mark.external
@pytest.mark.parametrize(
    ("name", "mistake"),
    [("gemma2", "window"), ("olmo3", "rope_scaling"), ("smollm3", "rope_pattern")],
)
def test_that_comparison_shows_a_mistake(tmp_path, name, mistake):
    write_family(tmp_path / "m", name, GGUF_CASES)
    file, model = (
        export(tmp_path / "m", tmp_path / "g", format="gguf").path,
        find_model(tmp_path / "m"),
    )
    shape = model.shape
    wider = shape.window and shape.window.model_copy(update={"size": shape.window.size + 1})
    wrong = {"window": wider, "rope_scaling": None, "rope_pattern": "RRRNN"}[mistake]
    model = replace(model, shape=shape.model_copy(update={mistake: wrong}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.architecture.families.gguf.Gguf.lacking", lambda *_: ())
        outcome = verify_gguf(file, model, model.load_tokenizer(), SAMPLE_TEXT[:400])
    assert outcome.figures["kl_divergence"] > 1e-3
