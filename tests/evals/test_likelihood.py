import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.evals import write_random_model
from treadle.errors import TreadleError
from treadle.evals import likelihood
from treadle.evals.batching import Batcher
from treadle.evals.likelihood import continuation_likelihoods
from treadle.evals.scorer import Scorer
from treadle.inference.loading import load
from treadle.text.bpe import learn_bpe

ids = st.lists(st.integers(0, 256), min_size=1, max_size=12)
requests = st.lists(st.tuples(ids, st.lists(ids, min_size=1, max_size=4)), min_size=1, max_size=4)


def plainly(model, context, continuation):
    logits = model(torch.tensor([context + continuation[:-1]])).logits[0, -len(continuation) :]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].sum().item()


@given(requests, st.integers(1, 200))
def test_shared_contexts_give_what_transformers_gives_one_by_one(
    loaded, reference_model, requests, batch_tokens
):
    found = continuation_likelihoods(loaded.model, requests, 64, Batcher(batch_tokens))
    for (context, continuations), group in zip(requests, found, strict=True):
        expected = [plainly(reference_model, context, ids) for ids in continuations]
        assert [one.log_probability for one in group] == pytest.approx(expected, abs=1e-3)
        assert [one.tokens for one in group] == [len(ids) for ids in continuations]


@pytest.mark.parametrize(
    ("context", "endings", "before"),
    [("a cat t", ["h", "hin"], "a cat "), ("a cat t", ["he", "o"], "a cat "), ("a ", ["th"], "a")],
)
def test_a_token_that_spans_the_join_is_scored(tmp_path, context, endings, before):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = write_random_model(tmp_path / "model", tokenizer=learn_bpe(["th"] * 9, 300))
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert len(tokenizer.encode("th")) == 1
    start = len(tokenizer.encode(before))
    wholes = [tokenizer.encode(context + ending) for ending in endings]
    expected = [plainly(model, ids[:start], ids[start:]) for ids in wholes]
    (found,) = Scorer(load(folder, "cpu", "fp32")).likelihoods([(context, endings)])
    assert [one.log_probability for one in found] == pytest.approx(expected, abs=1e-3)


def test_many_long_choices_are_split_without_changing_their_scores(loaded, monkeypatch):
    request = [([1, 2, 3], [list(range(n, n + 9)) for n in range(7)])]
    (together,) = continuation_likelihoods(loaded.model, request, 64, Batcher(999))
    monkeypatch.setattr(likelihood, "MAX_BRANCH_TOKENS", 20)
    (apart,) = continuation_likelihoods(loaded.model, request, 64, Batcher(999))
    assert [one.log_probability for one in apart] == pytest.approx(
        [one.log_probability for one in together], abs=1e-3
    )


def test_text_beyond_the_window_is_scored_in_pieces(loaded, reference_model):
    context, short, long = list(range(20)), [7, 8, 9], list(range(50, 61))
    (found,) = continuation_likelihoods(loaded.model, [(context, [short, long])], 8, Batcher(99))
    expected = [
        plainly(reference_model, context[-6:], short),
        plainly(reference_model, context[-1:], long[:8])
        + plainly(reference_model, long[2:8], long[8:]),
    ]
    assert [one.log_probability for one in found] == pytest.approx(expected, abs=1e-3)


def test_greedy_continuations_are_recognised(loaded):
    (greedy,) = loaded.generate([[5, 6]], max_tokens=4, stop_ids=())
    other = [*greedy[:-1], (greedy[-1] + 1) % 256]
    (found,) = continuation_likelihoods(loaded.model, [([5, 6], [greedy, other])], 64, Batcher(99))
    assert [one.is_greedy for one in found] == [True, False]


@given(st.lists(st.integers(1, 30), max_size=40), st.integers(30, 100), st.integers(1, 300))
def test_batches_go_longest_first_and_shrink_until_they_fit(lengths, memory, budget):
    batches = []

    def work(batch):
        if len(batch) * max(batch) > memory:
            raise torch.OutOfMemoryError("CUDA out of memory")
        batches.append(batch)
        return [-length for length in batch]

    assert Batcher(budget).map(work, lengths, int) == [-length for length in lengths]
    assert [length for batch in batches for length in batch] == sorted(lengths, reverse=True)
    assert all(len(batch) == 1 or len(batch) * max(batch) <= budget for batch in batches)


def test_the_cpu_allocators_own_error_counts_as_running_out():
    def work(batch):
        return [torch.empty(1 << 60, dtype=torch.uint8)]

    with pytest.raises(TreadleError, match="single sequence of 5 tokens"):
        Batcher(100).map(work, [5, 5, 5], int)


def test_other_errors_are_not_mistaken_for_it():
    with pytest.raises(RuntimeError, match="size"):
        Batcher(100).map(lambda _: [torch.ones(2) + torch.ones(3)], [5, 5], int)
