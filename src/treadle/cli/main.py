"""The `treadle` command. Only the module of the command that runs is imported."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from treadle.console import outliving
from treadle.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, TreadleError
from treadle.plugins.registry import own_plugins
from treadle.version import __version__

# A command returns its exit code, or None for 0.
COMMANDS = {
    "demo": ("demo:demo", "Train a small model, offline, on Python's own source."),
    "doctor": ("doctor:doctor", "Check this machine's install, devices and fast paths."),
    "init": ("recipes:init", "Print a short, commented recipe."),
    "tokenizer": ("data:tokenizer", "Train a byte-level BPE tokenizer."),
    "prepare": ("data:prepare", "Turn raw text into token files."),
    "inspect": ("data:inspect", "Show text, examples or tokens as training reads them."),
    "plan": ("recipes:plan", "Say what a recipe will cost, without running it."),
    "train": ("train:train", "Train a recipe, or continue where it stopped."),
    "rows": ("rows:rows", "Show the rows that one step of a run trained on."),
    "finetune": ("finetune:finetune", "Fine-tune a model on a file of questions or chats."),
    "study": ("study:study", "Teach a model your documents, and score its recall."),
    "eval": ("evaluate:evaluate", "Score a model on held-out text or benchmarks."),
    "generate": ("generate:generate", "Continue a prompt."),
    "chat": ("chat:chat", "Talk to a model."),
    "export": ("export:export", "Write a model for transformers or llama.cpp."),
    "import": ("imports:import_file", "Translate another trainer's file."),
    "report": ("report:report", "Compare runs on one HTML page."),
    "campaign": ("campaign:app", "Tune settings over seeds and training lengths."),
    "mix": ("mix:app", "Search for the best data mixture."),
    "ladder": ("ladder:app", "Forecast a large run from small ones."),
}


def build_app() -> App:
    app = App(
        name="treadle",
        help="Train language models, from a laptop to a Slurm cluster.",
        version=__version__,
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"treadle.cli.{target}", name=name, help=summary, sort_key=order)
    return app


@outliving("stderr")
def main(arguments: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # Python would spend a second on collecting torch's objects.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8")  # Jobs often run under the C locale.
    try:
        with own_plugins():
            return build_app()(arguments, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        command = " ".join(["treadle", *(error.command_chain or ())])
        hint = f"See `{command} --help`."
        if "--slurm" in (sys.argv if arguments is None else arguments):
            hint += " Other options of sbatch are given as in --sbatch=--mem=64G."
        return _complain(f"{error} {hint}", EXIT_BAD_INPUT)
    except TreadleError as error:
        return _complain(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _complain("interrupted. The same command continues.", EXIT_STOPPED)
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
    except OSError as error:
        return _complain(str(error), EXIT_FAILED)


def _complain(message: str, exit_code: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return exit_code
