"""The sections that never change the weights: `checkpoint`, `eval` and `logging`."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from treadle.recipe.data import Encoding
from treadle.sections.fields import Count, CountOrZero, LocalPath, Positive, Seconds, Section
from treadle.sections.marks import Added, Role


class Checkpoint(Section):
    """When to save, and what to keep. A `wsd` run also keeps its last step before the decay."""

    every: Count = 500
    """Save every n steps. A run also saves when it stops or ends."""
    interval: Annotated[Seconds | None, Added(2, before=900.0)] = 900.0
    """Also save when this long has passed since the last save: seconds, or such as `30m`."""
    keep: Count = 2
    """How many of the newest to keep."""
    keep_best: CountOrZero = 0
    """Also save at validations that rank among the n best so far, and keep those."""
    keep_every: Count | None = None
    """Also save every n-th step, and keep it for good."""
    keep_at: list[Count] = []
    """Also save these steps, and keep them for good."""


class Task(Section):
    """A benchmark. `NAME`, `NAME=FILE` and `NAME=hub:DATASET[:CONFIG[:SPLIT]]` are short forms."""

    name: str = Field(min_length=1)
    """`loss`, `hellaswag`, `nq`, `simpleqa_wiki`, `simpleqa_wiki_nll`, `gsm8k`, an lm-eval task,
    or any other name for your own multiple-choice or question file."""
    label: str | None = Field(None, min_length=1)
    """The name under which the scores appear. Default: `name`."""
    path: LocalPath | None = None
    """A local file, folder or glob to read. Default: the task's hub dataset."""
    encoding: Annotated[Encoding | None, Added(2, before=None)] = None
    """That of the text files, such as `cp1254`. Default: UTF-8, else the one that is detected."""
    sheet: Annotated[str | None, Added(2, before=None)] = None
    """The sheet of an xlsx file. Default: each visible one that has the columns."""
    hub: str | None = None
    """A Hugging Face dataset to read instead."""
    config: str | None = None
    """The hub dataset's configuration."""
    split: str | None = None
    """The hub dataset's split. Default: the task's own, else `validation`."""
    revision: str | None = None
    """The hub dataset's branch, tag or commit. The scores record the commit."""
    shots: CountOrZero | None = None
    """Solved examples before each question. Default: the task's own."""
    limit: Count | None = None
    """Score only the first n examples."""
    half: Literal["first", "second"] | None = None
    """Score only every other example, from the first or the second on. It goes before `limit`."""
    seq_len: Count | None = None
    """For `loss`: tokens in a row. Default: that of the model's run, else 1024."""
    document_masking: bool | None = None
    """For `loss`: attend only within each document. Default: as in the model's run, else false."""
    chat: bool | None = None
    """Ask through the chat template. Default: for `gsm8k` and your own questions if the model has
    one, and not for lm-eval's tasks."""
    max_tokens: Annotated[Count | None, Added(2, before=None)] = None
    """The most tokens in a reply, with its reasoning. Default: the task's own."""
    version: Annotated[Literal[1, 2], Added(2, before=1)] = 2
    """Of the scoring rules. Under 1, whole replies to your own questions are judged as for `nq`,
    and `gsm8k` is no built-in task."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, equals, place = value.partition("=")
        if place.startswith("hub:"):
            parts = (part or None for part in place.split(":", 3)[1:])
            return {"name": name, **dict(zip(("hub", "config", "split"), parts, strict=False))}
        return {"name": name, "path": type(value)(place) if equals else None}

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.path and (self.hub or self.config or self.split or self.revision):
            raise ValueError("hub, config, split and revision do not go together with path")
        return self


class Eval(Section):
    """Validation and benchmarks during the run."""

    every: Annotated[Count, Role.SELECTION] = 100
    """Validate every n steps."""
    max_rows: Annotated[Count, Role.SELECTION] = 256
    """The most rows of a periodic validation, or of each of `data.validation_sets`. The final one
    uses all."""
    best_by: Annotated[str | None, Role.SELECTION, Added(2, before=None)] = None
    """The validation set, or source, whose loss ranks the best checkpoints. Default: all."""
    tasks: list[Task] = []
    """Benchmarks to score on the way and at the end."""
    tasks_every: Count | None = None
    """Score the benchmarks every n steps. Default: `every`."""
    separate: bool = False
    """Score them in a process, or Slurm job, of their own, which training does not wait for."""


class Wandb(Section):
    """Send the metrics to Weights & Biases."""

    project: str = "treadle"
    """The project's name."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """Default: the name of the run's folder."""
    group: str | None = None
    """A name under which runs are shown together."""
    mode: Literal["online", "offline"] | None = None
    """Default: $WANDB_MODE, else online."""


def _collector(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("give a URL such as http://localhost:4318")
    if parts.password or parts.query:
        raise ValueError("recipes are stored, so put credentials into $OTEL_EXPORTER_OTLP_HEADERS")
    return url


class Otel(Section):
    """Send the metrics to an OpenTelemetry collector, by OTLP over HTTP."""

    endpoint: Annotated[str, AfterValidator(_collector)] | None = None
    """Default: $OTEL_EXPORTER_OTLP_ENDPOINT, else `http://localhost:4318`."""
    name: str | None = None
    """The attribute `treadle.run`. Default: the name of the run's folder."""


class Profile(Section):
    """Record a `torch.profiler` trace into `profile/`."""

    wait: CountOrZero = 10
    """Steps before each recording."""
    warmup: CountOrZero = 1
    """Steps that are traced and thrown away."""
    active: Count = 3
    """Steps that are recorded."""
    repeat: Count = 1
    """How many recordings."""
    memory: bool = False
    """Record allocations."""
    shapes: bool = False
    """Record the shapes of operands."""
    stack: bool = False
    """Record Python stacks."""
    flops: bool = False
    """Estimate the operations of matrix products."""


class Logging(Section):
    """What a run tells about itself."""

    every: Count = 10
    """Write a line of metrics every n steps."""
    tensorboard: bool = False
    """Also write TensorBoard events into `tensorboard/`."""
    wandb: Wandb | None = None
    otel: Annotated[Otel | None, Added(2, before=None)] = None
    profile: Profile | None = None
    probe_every: Count | None = None
    """Record each layer's weight, activation and gradient statistics every n steps."""
    peak_tflops: Positive | None = None
    """One device's peak rate, for the FLOP utilisation. Default: known for common GPUs."""
    slow_step: Seconds | None = None
    """Warn when a step takes longer. Default: several times the usual step."""
    slow_data: Seconds = 10.0
    """Warn when a step waits longer than this for its rows."""
    gc_every: Count | None = 1000
    """Collect Python's garbage every n steps, on all ranks at once; null leaves it to Python."""
    samples: CountOrZero = 3
    """How many samples of the final model the report shows."""
    report: bool = True
    """Write `report.html`."""
