"""`treadle demo`."""

from dataclasses import asdict
from pathlib import Path

from treadle.cli.demo_run import prepare_demo
from treadle.cli.output import JsonFlag, show
from treadle.cli.train import show_result
from treadle.launch.local import train_here
from treadle.run_folder import RunFolder

_PROMPT = "def read_lines(path):\n"


def demo(*overrides: str, out: Path = Path("runs/demo"), json: JsonFlag = False) -> int:
    """Train a tokenizer and a small model, offline, on the Python that runs this.

    Parameters
    ----------
    overrides
        Changes to the demo's recipe, such as train.steps=200.
    out
        The run's folder.
    """
    folder = RunFolder(out.expanduser())
    prepared = prepare_demo(folder.path, overrides)
    result = train_here(prepared.recipe, folder.path)
    if result.status != "finished":
        return show_result(result, folder.path, json)

    from treadle.inference.loading import load
    from treadle.model.generate import Sampling

    sampling = Sampling(temperature=0.7, top_k=40, seed=0)
    sample = _PROMPT + load(folder.model).complete(_PROMPT, max_tokens=100, sampling=sampling)
    gzip = prepared.gzip_bits_per_byte
    show(
        {"out": out, **asdict(result), "gzip_bits_per_byte": gzip, "sample": sample},
        f"A sample from the model:\n\n{sample}\n\n"
        f"Held-out text takes {result.val_bits_per_byte:.3f} bits per byte; "
        f"gzip -9 needs {gzip:.3f}.\n"
        f"Model:  {folder.model}\nReport: {folder.report}",
        as_json=json,
    )
    return 0
