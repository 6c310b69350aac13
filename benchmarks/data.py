"""How fast text is prepared and streamed, and what a very large corpus costs at start-up.

python benchmarks/data.py [--megabytes 8] [--rounds 3] [--only prepare,scaling,startup,stream]

The text is the source of Python's standard library. Linux only: it reads /proc.
"""

import argparse
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import re
import shutil
import statistics
import struct
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from treadle.data.batches import lay_out
from treadle.data.corpus import open_corpus
from treadle.data.order.stream import Stream
from treadle.data.preparing.prepare import plan_parts, prepare_parts
from treadle.data.preparing.shard_writer import Encoder
from treadle.recipe.schema import Recipe
from treadle.tables.formats import ReadOptions
from treadle.text.bpe import learn_bpe
from treadle.text.tokenizer import load_tokenizer

DOCUMENT_CHARACTERS = 4000
SPARSE_FILES, SPARSE_TOKENS, SPARSE_DOCUMENTS = 310, 300 * 10**9, 10**9


def documents(megabytes):
    """Pieces of source files, repeated as often as it takes, each with a number of its own."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    texts = (path.read_text("utf-8", "replace") for path in itertools.cycle(files))
    size = DOCUMENT_CHARACTERS
    pieces = (text[at : at + size] for text in texts for at in range(0, len(text), size))
    left = megabytes * 10**6
    for number, piece in enumerate(pieces):
        if left <= 0:
            return
        left -= len(piece)
        yield f"# {number}\n{piece}".replace("\0", "").replace("\ufffd", "")


def write_corpus(path, megabytes, every=1):
    with path.open("w", encoding="utf-8") as file:
        for text in itertools.islice(documents(megabytes), 0, None, every):
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)
    return path


def timed(work, *arguments):
    """Wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        work(*arguments)
    return time.perf_counter() - wall, time.process_time() - cpu


def in_fresh_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def proc_figure(file, key):
    return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/self/{file}").read_text())[1])


def peak_megabytes():
    return proc_figure("status", "VmHWM") * 1024 / 1e6


def prepare_afresh(corpus, tokenizer, out):
    shutil.rmtree(out, ignore_errors=True)
    parts = plan_parts([corpus], out, ReadOptions(), None)
    prepare_parts(parts, Encoder.of(tokenizer, bos=False, eos=True, eos_id=None), out, (0, 1))


def measure_prepare(folder, options):
    tokenizer = load_tokenizer(folder / "tokenizer")
    megabytes = 3 * options.megabytes
    texts = list(documents(megabytes))

    def bare():
        """The library's fastest call, on text in memory, with its results thrown away."""
        for start in range(0, len(texts), 1000):
            tokenizer.backend.encode_batch_fast(
                texts[start : start + 1000], add_special_tokens=False
            )

    contenders = {"bare tokenizers": (bare,)}
    for label, name in (("JSONL", "rate.jsonl"), ("one text file", "rate.txt")):
        corpus = write_corpus(folder / name, megabytes)
        contenders[f"prepare, {label}"] = (prepare_afresh, corpus, tokenizer, folder / "out")
    rounds = [
        {name: timed(*call) for name, call in contenders.items()} for _ in range(options.rounds)
    ]
    for name in contenders:
        rate = statistics.median(megabytes / times[name][0] for times in rounds)
        wall, cpu = (
            statistics.median(times["bare tokenizers"][at] / times[name][at] for times in rounds)
            for at in (0, 1)
        )
        print(f"{name}: {rate:.2f} MB/s, {wall:.0%} of the bare rate ({cpu:.0%} by CPU time)")


def prepare_cost(corpus, folder):
    tokenizer = load_tokenizer(folder / "tokenizer")
    return *timed(prepare_afresh, corpus, tokenizer, folder / "out"), peak_megabytes()


def measure_scaling(folder, options):
    """The small corpus is every tenth document of the large one, so both are as hard to split."""
    for suffix in (".jsonl", ".txt"):
        corpora = [
            write_corpus(folder / f"scaling-{every}{suffix}", 10 * options.megabytes, every)
            for every in (10, 1)
        ]
        rounds = [
            [in_fresh_process(prepare_cost, corpus, folder) for corpus in corpora]
            for _ in range(options.rounds)
        ]
        for corpus, costs in zip(corpora, zip(*rounds, strict=True), strict=True):
            wall, cpu, peak = map(statistics.median, zip(*costs, strict=True))
            print(
                f"prepare {corpus.stat().st_size / 1e6:.1f} MB of {suffix}: {wall:.2f} s "
                f"({cpu:.2f} s of CPU), peak {peak:.0f} MB"
            )


def write_sparse_pair(prefix, tokens, count):
    """A Megatron pair of full size that is all holes, but for what ties the two together."""
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * tokens)
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1))
        for offset, value in (
            (4 * count - 4, struct.pack("<i", 300)),
            (12 * count - 8, struct.pack("<q", 2 * (tokens - 300))),
            (20 * count, struct.pack("<q", count)),
        ):
            file.seek(34 + offset)
            file.write(value)


def open_stream(data, at_row=0, state=None):
    model = {"width": 64, "layers": 1, "heads": 2, "vocab_size": 50304}
    corpus = open_corpus(Recipe.from_dict({"model": model, "data": data}), load_tokenizer("bytes"))
    return Stream(corpus.sources, corpus.weights, 42, state, at_row)


def first_batch(data, step, state):
    """Seconds from the recipe to a batch of 1,024 rows, and the whole process's peak memory."""
    wall, cpu, row = time.perf_counter(), time.process_time(), step * 1024
    stream = open_stream(data, row, state)
    lay_out(stream.rows(range(row, row + 1024)), data["seq_len"], 8)
    return time.perf_counter() - wall, time.process_time() - cpu, peak_megabytes(), stream.state()


def measure_startup(folder, _):
    (folder / "sparse").mkdir()
    prefixes = [folder / "sparse" / f"part-{number:03}" for number in range(SPARSE_FILES)]
    for prefix in prefixes:
        write_sparse_pair(
            prefix, -(-SPARSE_TOKENS // SPARSE_FILES), -(-SPARSE_DOCUMENTS // SPARSE_FILES)
        )
    for label, sources in (
        ("one source", {"all": folder / "sparse"}),
        ("310 sources", {prefix.name: prefix for prefix in prefixes}),
    ):
        state = None
        for step in (0, 100_000):
            data = {"seq_len": 2048, "sources": sources}
            wall, cpu, peak, state = in_fresh_process(first_batch, data, step, state)
            print(
                f"300B tokens in {label}, batch after step {step:,}: "
                f"{wall:.2f} s ({cpu:.2f} s of CPU), peak {peak:.0f} MB"
            )


def stream_rate(data, tokens):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    stream, seq_len = open_stream(data), data["seq_len"]

    def read():
        for row in range(0, tokens // seq_len, 128):
            lay_out(stream.rows(range(row, row + 128)), seq_len, 128)

    before = [proc_figure("io", key) for key in ("rchar", "syscr")]
    wall, cpu = timed(read)
    size, reads = (
        proc_figure("io", key) - b for key, b in zip(("rchar", "syscr"), before, strict=True)
    )
    return tokens / wall, tokens / cpu, size / reads


def measure_stream(folder, options):
    megabytes = 10 * options.megabytes
    corpus = write_corpus(folder / "stream.jsonl", megabytes)
    timed(prepare_afresh, corpus, load_tokenizer("bytes"), folder / "out")
    for seq_len, masking in ((1024, False), (1024, True), (256, False)):
        data = {"seq_len": seq_len, "document_masking": masking, "sources": {"a": folder / "out"}}
        rate, cpu_rate, read = in_fresh_process(stream_rate, data, 2 * megabytes * 10**6)
        print(
            f"stream, rows of {seq_len}{', masked' * masking}: {rate / 1e6:.0f}M tokens/s "
            f"({cpu_rate / 1e6:.0f}M by CPU time), reads of {read / 1e3:.0f} KB"
        )


MEASURES = {
    "prepare": measure_prepare,
    "scaling": measure_scaling,
    "startup": measure_startup,
    "stream": measure_stream,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=8, help="the smallest corpus")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default=",".join(MEASURES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        learn_bpe(documents(options.megabytes), 32_000).save(folder / "tokenizer")
        for measure in options.only.split(","):
            MEASURES[measure](folder, options)


if __name__ == "__main__":
    main()
