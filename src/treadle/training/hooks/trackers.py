"""TensorBoard and Weights & Biases, neither of which may end a run."""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from treadle.console import note, warn
from treadle.files import to_json, write_text
from treadle.recipe.housekeeping import Wandb
from treadle.training.hooks.base import RunInfo, Sink

_COURSE = {"loss", "lr"}
"""The metrics that tell whether a step is the one that was taken before."""


class ForgivingSink:
    """Turns a sink's failures into one warning. Later records are still offered to it."""

    def __init__(self, name: str, open_sink: Callable[[], Sink]) -> None:
        self._name = name
        self._warned = False
        self._sink: Sink | None = None
        with self._forgiving():
            self._sink = open_sink()

    def write(self, record: dict[str, Any]) -> None:
        if self._sink is not None:
            with self._forgiving():
                self._sink.write(record)

    def close(self) -> None:
        sink, self._sink = self._sink, None
        if sink is not None:
            with self._forgiving():
                sink.close()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                warn(f"{self._name} failed, and training goes on without it: {error}")
            self._warned = True


class TensorBoardSink:
    def __init__(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides what a killed attempt logged after the checkpoint that we resume from.
        folder = run.folder.path / "tensorboard"
        self._writer = SummaryWriter(folder, purge_step=run.start_step + 1, flush_secs=10)

    def write(self, record: dict[str, Any]) -> None:
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                self._writer.add_scalar(key, value, record["step"])

    def close(self) -> None:
        self._writer.close()


class WandbSink:
    """Sends each value of each step once, since W&B cannot take one back.

    Its rewind is a preview that excludes an axis of one's own. So the steps that a resumed run
    repeats are not sent again. If they turn out otherwise, a new W&B run gets the whole history.
    """

    def __init__(self, run: RunInfo, options: Wandb) -> None:
        self._info, self._options = run, options
        self._id_file = run.folder.path / "wandb" / "run-id"
        if not self._id_file.exists():
            self._choose_id()
        self._open()

    def write(self, record: dict[str, Any]) -> None:
        sent = self._sent[record["step"]]
        repeated = _COURSE & sent.keys() & record.keys()
        if any(to_json(sent[key]) != to_json(record[key]) for key in repeated):  # NaN too.
            note(f"Step {record['step']} differs from what W&B has, so a new W&B run begins.")
            self.close()
            self._choose_id()
            self._open()
            for line in self._info.folder.read_metrics():
                self._send(line)
        self._send(record)

    def close(self) -> None:
        self._run.finish()

    def _choose_id(self) -> None:
        self._id_file.parent.mkdir(exist_ok=True)
        write_text(self._id_file, uuid.uuid4().hex[:12])

    def _open(self) -> None:
        import wandb

        run, options, run_id = self._info, self._options, self._id_file.read_text().strip()
        self._journal = self._id_file.with_name(f"sent-{run_id}.jsonl")
        self._journal.touch()
        self._sent: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for line in self._journal.read_bytes().splitlines():
            with suppress(ValueError):  # Cut short by a crash.
                record = json.loads(line)
                self._sent[record.pop("step")] |= record
        self._run = wandb.init(
            project=options.project,
            entity=options.entity,
            name=options.name or run.folder.path.resolve().name,
            group=options.group,
            mode=options.mode,
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=run.folder.path,
            config=run.recipe.to_dict(),
            settings=wandb.Settings(console="off", quiet=True),
        )
        # W&B's own counter cannot go back, as late scores need it to.
        self._run.define_metric("*", step_metric="step")

    def _send(self, record: dict[str, Any]) -> None:
        step = record["step"]
        new = {
            key: value for key, value in record.items() if key not in ("step", *self._sent[step])
        }
        if new:
            self._run.log({"step": step, **new})
            self._sent[step] |= new
            with self._journal.open("a", encoding="utf-8") as journal:
                journal.write(to_json({"step": step, **new}) + "\n")
