"""What several formats translate alike."""

from typing import Any

from treadle.importers.translation import Translation

PRECISIONS = {
    **dict.fromkeys(("bf16", "bfloat16", "amp_bf16"), "bf16"),
    **dict.fromkeys(("fp32", "float32"), "fp32"),
}
LOADED = "the loaded weights replace the initial ones"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def note_batch(job: Translation, each: int, devices: int | None, assumed: int = 1) -> None:
    """Warn that the original states one device's batch, and treadle the whole update's."""
    if devices:
        text = f"{each} for each of the original's {devices} devices; the same on any number."
    else:
        fewest = "one is" if assumed == 1 else f"{assumed}, the fewest that it allows, are"
        text = (
            f"The file does not state the number of devices, so {fewest} assumed. If the original "
            f"ran on N, write {each} x N: {each * assumed * 16} for {assumed * 16}."
        )
    job.note("train.batch_size", text)


def note_no_validation(job: Translation) -> None:
    job.note(
        "data.validation_fraction",
        "The original holds nothing out; treadle validates on a little of each source. "
        "Write 0 to train on all of it.",
    )


def put_wandb(job: Translation, section: str, *switches: str) -> None:
    job.put("logging.wandb", {}, *switches)
    for name in ("project", "entity", "group", "name"):
        job.put(f"logging.wandb.{name}", job[f"{section}.{name}"], f"{section}.{name}")
