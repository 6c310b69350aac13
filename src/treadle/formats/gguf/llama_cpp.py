"""Asking llama.cpp's programs about a GGUF file and a text."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError

PROGRAMS = ("llama-tokenize", "llama-perplexity", "llama-completion")
LOGIT_RANGE = 16
"""llama.cpp saves a logit that is further below its row's best as this far below."""
_MOST_SECONDS = 1800


def is_installed() -> bool:
    return all(map(shutil.which, PROGRAMS))


@dataclass(frozen=True)
class Predictions:
    perplexity: float
    log_probabilities: NDArray[np.float32]
    """For the scored tokens of the first chunk."""


@dataclass(frozen=True)
class LlamaCpp:
    """The text is cut into chunks, and the second half of each is scored."""

    model: Path
    text: Path
    chunk_length: int
    threads: int
    quantized: bool

    def tokens(self, *, parse_special: bool = False) -> list[int]:
        options = ["--ids"] if parse_special else ["--ids", "--no-parse-special"]
        command = self._command("llama-tokenize", *options)
        done = subprocess.run(command, stdin=DEVNULL, capture_output=True, check=False)
        found = re.search(rb"(?m)^\[[\d, ]*\]$", done.stdout)
        if done.returncode or found is None:
            raise _failure("llama-tokenize", done.stderr + b"\n" + done.stdout)
        return list(json.loads(found[0]))

    def question_tokens(self, context: int) -> list[int]:
        """The prompt that llama.cpp makes of the text as a user's turn, by the file's template."""
        chat = ("--jinja", "--conversation", "--verbose-prompt", "--no-warmup")
        sizes = ("-n", "1", "-c", str(context), "-t", str(self.threads))
        command, log = self._command("llama-completion", *chat, *sizes), b""
        # It waits for a second turn while its input is open, and so cannot exit before its log.
        with subprocess.Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=PIPE) as process:
            patience = threading.Timer(_MOST_SECONDS, process.kill)
            patience.start()
            try:
                for line in process.stderr or ():
                    log += line
                    if b"sampler seed" in line:
                        break
            finally:
                patience.cancel()
                process.kill()
        found = re.search(rb"(?s)number of tokens in prompt = \d+\n(.*)sampler seed", log)
        if found is None:
            raise _failure("llama-completion", log)
        return [int(id_) for id_ in re.findall(rb"(\d+) -> '", found[1])]

    def predictions(self, chunks: int) -> Predictions:
        """From the logits that it saves. Its log comes from a thread, and may lack the last lines.

        They come through a pipe, since as a file they would take gigabytes.
        """
        ours, theirs = os.pipe()
        saving = ("--save-all-logits", f"/dev/fd/{theirs}")
        command = self._command("llama-perplexity", *self._scoring(chunks), *saving)
        with tempfile.TemporaryFile() as log, os.fdopen(ours, "rb") as saved:
            with os.fdopen(theirs, "wb"):
                process = subprocess.Popen(
                    command, stdin=DEVNULL, stdout=log, stderr=log, pass_fds=[theirs]
                )
            with process, saved:
                found = self._read_predictions(saved, chunks)
            if process.returncode or found is None:
                log.seek(0)
                raise _failure("llama-perplexity", log.read())
        return found

    def _read_predictions(self, saved: IO[bytes], chunks: int) -> Predictions | None:
        """A mark, three sizes and the tokens come first. Each row is then linear in 16 bits."""
        length, losses, first = self.chunk_length, [], None
        head = saved.read(size := 8 + 4 * (3 + chunks * length))
        if len(head) < size:
            return None
        numbers = np.frombuffer(head, "i4", offset=8)
        its_length, vocab_size, its_chunks = numbers[:3].tolist()
        if (its_length, its_chunks) != (length, chunks):
            return None
        row = np.dtype(
            [("scale", "f4"), ("lowest", "f4"), ("codes", "u2", -(-vocab_size // 2) * 2)]
        )
        for targets in numbers[3:].reshape(chunks, length)[:, length // 2 + 1 :]:
            data = saved.read(size := len(targets) * row.itemsize)
            if len(data) < size:
                return None
            rows = np.frombuffer(data, row)
            scale, lowest, codes = rows["scale"], rows["lowest"], rows["codes"]
            losses.append(-(lowest + scale * codes[np.arange(len(targets)), targets]))
            if first is None:
                first = lowest[:, None] + scale[:, None] * codes[:, :vocab_size]
        assert first is not None
        return Predictions(float(np.exp(np.mean(losses, dtype=np.float64))), first)

    def _scoring(self, chunks: int) -> list[str]:
        length = str(self.chunk_length)
        # From 32 tokens at a time, builds with BLAS compute in fp32. That is much faster, but
        # beside quantized weights it would hide the rounding that generation has.
        batches = ["-c", length, "-b", length, "-ub", "16" if self.quantized else length]
        return [*batches, "--chunks", str(chunks), "-t", str(self.threads)]

    def _command(self, program: str, *options: str) -> list[str]:
        return [program, "-m", str(self.model), "-f", str(self.text), "--no-escape", *options]


def _failure(program: str, output: bytes) -> TreadleError:
    last_lines = "\n".join(output.decode(errors="replace").strip().splitlines()[-5:])
    return TreadleError(f"The file is written, but {program} failed on it:\n{last_lines}")
