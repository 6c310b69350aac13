"""Asking llama.cpp's programs about a GGUF file and a text."""

import json
import re
import shutil
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError

PROGRAMS = ("llama-tokenize", "llama-perplexity", "llama-completion")
_MOST_SECONDS = 1800
_ATTEMPTS = 8
"""llama.cpp logs from a thread, and with a small model it can exit before its last lines."""


def is_installed() -> bool:
    return all(map(shutil.which, PROGRAMS))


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
        return list(json.loads(self._run("llama-tokenize", r"^(\[[\d, ]*\])$", *options)[1]))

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
        output = log.decode(errors="replace")
        found = re.search(r"(?s)number of tokens in prompt = \d+\n(.*)sampler seed", output)
        if found is None:
            raise _failure("llama-completion", output)
        listed = found[1]
        return [int(id_) for id_ in re.findall(r"(\d+) -> '", listed)]

    def perplexity(self, chunks: int) -> float:
        return float(self._run("llama-perplexity", r"PPL = (\S+)", *self._scoring(chunks))[1])

    def log_probabilities(self, vocab_size: int) -> NDArray[np.float32]:
        """For the scored tokens of the first chunk. None is more than 16 below its row's best."""
        saved = self.text.with_name("logits")
        self._run("llama-perplexity", "", *self._scoring(1), "--save-all-logits", str(saved))
        # A mark, three sizes and the tokens come first. Each row is then linear in 16 bits.
        codes = ("codes", "u2", vocab_size + vocab_size % 2)
        row = np.dtype([("scale", "f4", (1,)), ("lowest", "f4", (1,)), codes])
        rows = np.fromfile(saved, row, offset=8 + 4 * (3 + self.chunk_length))
        return np.asarray(rows["lowest"] + rows["scale"] * rows["codes"][:, :vocab_size])

    def _scoring(self, chunks: int) -> list[str]:
        length = str(self.chunk_length)
        # From 32 tokens at a time, builds with BLAS compute in fp32. That is much faster, but
        # beside quantized weights it would hide the rounding that generation has.
        batches = ["-c", length, "-b", length, "-ub", "16" if self.quantized else length]
        return [*batches, "--chunks", str(chunks), "-t", str(self.threads)]

    def _command(self, program: str, *options: str) -> list[str]:
        return [program, "-m", str(self.model), "-f", str(self.text), "--no-escape", *options]

    def _run(self, program: str, answer: str, *options: str) -> re.Match[str]:
        """Where the pattern `answer` matches the program's output."""
        command = self._command(program, *options)
        for _ in range(_ATTEMPTS):
            done = subprocess.run(command, stdin=DEVNULL, capture_output=True, check=False)
            output = (done.stderr + b"\n" + done.stdout).decode(errors="replace")
            if done.returncode:
                break
            if found := re.search(answer, output, re.MULTILINE):
                return found
        raise _failure(program, output)


def _failure(program: str, output: str) -> TreadleError:
    last_lines = "\n".join(output.strip().splitlines()[-5:])
    return TreadleError(f"The file is written, but {program} failed on it:\n{last_lines}")
