from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.models import write_tiny_model
from treadle.inference.loading import load, text_pieces
from treadle.model.generate import Sampling
from treadle.text.tokenizer import load_tokenizer

PROMPTS = [[5, 9, 200], [7], list(range(40, 70)), [1, 2, 3, 4, 5, 6]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"tie_embeddings": False, "qk_norm": True}
    return write_tiny_model(tmp_path_factory.mktemp("generate") / "model", shape=shape)


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder, "cpu", "fp32")


def greedy_in_transformers(folder, prompt, tokens, **settings):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    settings |= {"suppress_tokens": list(range(257, 320)), "do_sample": False}
    written = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, **settings)
    return [token for token in written[0, len(prompt) :].tolist() if token != 256]


def test_a_batch_of_unequal_prompts_continues_as_each_does_in_transformers(loaded, folder):
    expected = [greedy_in_transformers(folder, prompt, 20) for prompt in PROMPTS]
    assert loaded.generate(PROMPTS, max_tokens=20) == expected


def test_the_repetition_penalty_is_that_of_transformers(loaded, folder):
    expected = [greedy_in_transformers(folder, ids, 40, repetition_penalty=1.3) for ids in PROMPTS]
    penalised = loaded.generate(PROMPTS, max_tokens=40, sampling=Sampling(repetition_penalty=1.3))
    assert penalised == expected != loaded.generate(PROMPTS, max_tokens=40)


def test_sequences_that_stop_leave_the_others_unchanged(loaded):
    whole = loaded.generate(PROMPTS, max_tokens=20, stop_ids=())
    stops = {whole[0][2], whole[2][7]}
    ends = [next((at for at, token in enumerate(ids) if token in stops), 20) for ids in whole]
    assert len(set(ends)) > 2
    cut = [ids[:end] for ids, end in zip(whole, ends, strict=True)]
    assert loaded.generate(PROMPTS, max_tokens=20, stop_ids=stops) == cut
    enough = loaded.generate(PROMPTS, max_tokens=20, stop_ids=(), is_done=lambda new: len(new) == 4)
    assert enough == [ids[:4] for ids in whole]


def test_a_seed_repeats_its_text_and_padding_rows_are_never_drawn(loaded):
    def draw(seed):
        return loaded.generate([[1]] * 4, max_tokens=30, sampling=Sampling(5.0, seed=seed))

    assert draw(1) == draw(1) != draw(2)
    assert len(set(map(tuple, draw(1)))) == 4
    assert max(token for ids in draw(3) for token in ids) < 257


@given(st.floats(0.1, 3), st.none() | st.integers(1, 60), st.floats(0.05, 1), st.integers(0, 99))
def test_probabilities_are_those_of_transformers(temperature, top_k, top_p, seed):
    import transformers

    logits = 3 * torch.randn(2, 50, generator=torch.Generator().manual_seed(seed))
    expected = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    expected = transformers.TopKLogitsWarper(top_k or 50)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).softmax(-1)
    ours = Sampling(temperature, top_k, top_p).probabilities(logits)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_draws_follow_the_probabilities():
    shares = [0.0, 0.1, 0.0, 0.6, 0.3, 0.0]
    logits = torch.tensor(shares).log().expand(10_000, -1)
    counts = Counter(Sampling(1.0).choose(logits, [np.random.default_rng(0)] * 10_000).tolist())
    assert counts.keys() == {1, 3, 4}
    assert [counts[token] / 10_000 for token in range(6)] == pytest.approx(shares, abs=0.015)


@given(st.text(), st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streamed_pieces_are_whole_characters_that_add_up_to_the_text(prompt, text):
    tokenizer = load_tokenizer("bytes")
    assert list(text_pieces(tokenizer, tokenizer.encode(prompt), text.encode())) == list(text)


def test_the_command_prints_the_prompt_and_its_continuation(cli, folder, loaded):
    arguments = ("generate", folder, "- 007 é", "--max-tokens", 9, "--precision", "fp32")
    text = loaded.complete("- 007 é", max_tokens=9, sampling=Sampling(0.8, seed=0))
    assert cli(*arguments, "--json").json == {"prompt": "- 007 é", "text": text}
    assert cli(*arguments).out == f"- 007 é{text}\n"
    assert cli("generate", folder, "", "--json").json["text"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--temperature=-1"], "temperature"),
        (["--temperature", "nan"], "temperature"),
        (["--top-k", 0], "top-k"),
        (["--top-p", 1.5], "top-p"),
        (["--repetition-penalty", 0], "repetition penalty"),
        (["--max-tokens", 0], "1 or more"),
        (["--max-tokens", 10**12], "limit"),
        (["--device", "tpu"], "tpu"),
    ],
)
def test_bad_options_are_refused(cli, folder, flags, named):
    outcome = cli("generate", folder, "a", *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert named in outcome.err


def test_a_batch_generates_past_a_sliding_window_as_each_prompt_alone(tmp_path):
    shape = {"tie_embeddings": False, "window": {"size": 3, "pattern": "SL"}}
    loaded = load(write_tiny_model(tmp_path / "m", shape=shape), "cpu", "fp32")
    for prompt, new in zip(PROMPTS, loaded.generate(PROMPTS, max_tokens=8), strict=True):
        logits = loaded.model.logits(loaded.model.hidden(torch.tensor([[*prompt, *new]])))
        assert logits[0, len(prompt) - 1 : -1, :256].argmax(-1).tolist() == new


@pytest.mark.gpu
def test_cuda_continues_as_the_cpu_does(folder, loaded):
    on_cuda = load(folder, "cuda", "fp32")
    assert on_cuda.generate(PROMPTS, max_tokens=8) == loaded.generate(PROMPTS, max_tokens=8)
    assert on_cuda.complete("a", sampling=Sampling(1.0, 20, 0.9, seed=0))
