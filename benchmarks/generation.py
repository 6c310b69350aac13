"""Generated tokens a second for 64 prompts of mixed lengths: treadle against transformers.

    python benchmarks/generation.py

The prompts are random tokens, of 16 to 256, and share nothing. Each gets a greedy answer of a set
length, so both write the same number of tokens: 48 each, or with --uneven from 8 to 88.
transformers is given prompts sorted by length, and counts at the faster of its batch sizes.
"""

import argparse
import random
import time

import torch
import transformers

import treadle
from treadle.inference.generation import Request


class Enough(transformers.StoppingCriteria):
    def __init__(self, ends):
        self.ends = ends

    def __call__(self, input_ids, scores, **_):
        return self.ends <= input_ids.shape[1]


def with_transformers(model, requests, size):
    order = sorted(range(len(requests)), key=lambda number: len(requests[number].prompt))
    written = {}
    for start in range(0, len(order), size):
        batch = [requests[number] for number in order[start : start + size]]
        width = len(batch[-1].prompt)
        rows = [[-1] * (width - len(each.prompt)) + each.prompt for each in batch]
        ids = torch.tensor(rows, device=model.device)
        ends = ids.new_tensor([width + each.max_tokens for each in batch])
        output = model.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            max_new_tokens=max(each.max_tokens for each in batch),
            stopping_criteria=[Enough(ends)],
            do_sample=False,
        )
        for number, row, end in zip(order[start:], output.tolist(), ends.tolist(), strict=False):
            written[number] = row[width:end]
    return written


def with_treadle(loaded, requests):
    return {each.number: each.tokens for each in loaded.completions(requests, stop_ids=())}


def rate(work, requests):
    work([Request(each.prompt[:16], 2) for each in requests[:4]])  # To warm up.
    started = time.perf_counter()
    tokens = sum(map(len, work(requests).values()))
    assert tokens == sum(each.max_tokens for each in requests)
    return tokens / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--uneven", action="store_true")
    options = parser.parse_args()

    loaded, draws = treadle.load(options.model, precision=options.precision), random.Random(0)
    requests = [
        Request(
            draws.choices(range(loaded.tokenizer.vocab_size), k=draws.randint(16, 256)),
            draws.randint(8, 88) if options.uneven else 48,
        )
        for _ in range(options.prompts)
    ]
    dtype, device = loaded.model.dtype, loaded.model.device
    print(f"{options.model}, {dtype} on {device}, {torch.get_num_threads()} threads")
    ours = rate(lambda some: with_treadle(loaded, some), requests)
    print(f"treadle: {ours:.0f} tokens/s", flush=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    model.generation_config.eos_token_id = None
    theirs = []
    for size in options.batch_sizes:
        theirs.append(rate(lambda some, size=size: with_transformers(model, some, size), requests))
        print(f"transformers {transformers.__version__}, batch {size}: {theirs[-1]:.0f} tokens/s")
    print(f"treadle / transformers: {ours / max(theirs):.2f}")


if __name__ == "__main__":
    main()
