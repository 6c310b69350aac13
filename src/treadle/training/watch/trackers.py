"""TensorBoard and Weights & Biases, neither of which may end a run."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from treadle.console import warn
from treadle.files import write_text
from treadle.recipe.housekeeping import Wandb
from treadle.training.hooks import RunInfo, Sink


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
    def __init__(self, run: RunInfo, options: Wandb) -> None:
        import wandb

        id_file = run.folder.path / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            write_text(id_file, uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=options.project,
            entity=options.entity,
            name=options.name or run.folder.path.resolve().name,
            group=options.group,
            mode=options.mode,
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",
            dir=run.folder.path,
            config=run.recipe.to_dict(),
            settings=wandb.Settings(console="off", quiet=True),
        )
        # W&B's own counter cannot go back, as late scores and a resumed run need it to.
        self._run.define_metric("*", step_metric="step")

    def write(self, record: dict[str, Any]) -> None:
        self._run.log(dict(record))

    def close(self) -> None:
        self._run.finish()
