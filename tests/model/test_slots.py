import random
from dataclasses import replace

import pytest
import torch

from support.models import write_tiny_model
from treadle.doctor.generation_trial import GREEDY_LIMITS, greedy_error
from treadle.inference.generation import Generator, Request
from treadle.inference.loading import load
from treadle.model.attention import Cache
from treadle.model.generate import Sampling


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("slots") / "m", shape={"tie_embeddings": False})


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, "cpu", "fp32").model


def tangled(seed, count=14):
    """Prompts that repeat, extend and branch off each other."""
    draws, prompts = random.Random(seed), [[1]]
    for _ in range(count):
        other = draws.choice(prompts)
        start = other[: draws.choice([0, len(other), draws.randrange(len(other))])]
        prompts.append([*start, *draws.choices(range(256), k=draws.choice([0, 1, 5, 40]))] or [2])
    return [Request(prompt, draws.randint(1, 9), key) for key, prompt in enumerate(prompts)]


def written(generator, requests):
    done = sorted(generator.complete(requests), key=lambda each: each.number)
    return [each.tokens for each in done]


@torch.no_grad()
def plainly(model, request):
    """The whole text goes through the model for each token."""
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(model.logits(model.hidden(torch.tensor([tokens]))[0, -1]).argmax().item())
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize("seed", range(4))
def test_slots_give_what_plain_generation_does(model, seed):
    requests = tangled(seed)
    expected = [plainly(model, request) for request in requests]
    for slots, batch_tokens in [(None, None), (4, 16), (9, 100)]:
        generator = Generator(model, slots=slots, batch_tokens=batch_tokens)
        assert written(generator, requests) == expected


def test_a_sample_depends_on_the_seed_and_its_request_alone(model):
    generator = Generator(model, Sampling(1.0, seed=3))
    requests = tangled(7)
    alone = [written(generator, [request])[0] for request in requests]
    assert written(generator, requests) == alone
    assert written(replace(generator, slots=3), requests[::-1]) == alone[::-1]
    assert written(replace(generator, sampling=Sampling(1.0, seed=4)), requests) != alone


@pytest.fixture
def passes(model):
    sizes = []
    hook = model.model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    yield sizes
    hook.remove()


def test_a_common_start_is_read_once(model, passes):
    requests = [Request([*range(100), 200 + n, 7, 8], 1, key) for n in range(4) for key in range(3)]
    written(Generator(model), requests)
    assert passes == [(1, 102), (3, 2), (12, 1)]


def test_a_free_slot_is_refilled_and_results_come_as_they_end(model, passes):
    requests = [Request([1], 12), *(Request([n], 3) for n in range(2, 6))]
    order = [(each.number, len(passes)) for each in Generator(model, slots=2).complete(requests)]
    assert order == [(1, 3), (2, 6), (3, 9), (0, 12), (4, 12)]


@pytest.mark.parametrize("calls", [0, 9, 25])
def test_generation_goes_on_in_fewer_slots_when_memory_runs_out(model, monkeypatch, calls):
    generator, requests = Generator(model, Sampling(1.0, seed=0), slots=8), tangled(1)
    expected, extend, seen = written(generator, requests), Cache.extend, []

    def scarce(cache, *arguments):
        seen.append(cache.slots)
        if len(seen) > calls and cache.slots > 2:
            raise torch.OutOfMemoryError
        return extend(cache, *arguments)

    monkeypatch.setattr(Cache, "extend", scarce)
    assert written(generator, requests) == expected
    assert seen[-1] == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_doctor_tells_right_generation_from_wrong(monkeypatch, precision):
    assert greedy_error("cpu", precision) <= GREEDY_LIMITS[precision]
    monkeypatch.setattr(Cache, "copy", lambda *_: None)
    assert greedy_error("cpu", precision) > 5 * GREEDY_LIMITS[precision]


@pytest.mark.parametrize("is_faster", [False, True])
def test_a_cpu_with_bf16_takes_fp32_where_that_is_faster(folder, monkeypatch, is_faster):
    monkeypatch.setattr("treadle.devices.choice._has_bf16", lambda _: True)
    monkeypatch.setattr("treadle.inference.loading.fp32_is_faster", lambda _: is_faster)
    assert load(folder, "cpu").model.dtype == (torch.float32 if is_faster else torch.bfloat16)
    assert load(folder, "cpu", "bf16").model.dtype == torch.bfloat16
