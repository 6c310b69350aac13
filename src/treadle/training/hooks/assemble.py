"""From the recipe's `logging` section to sinks and hooks."""

from torch import nn

from treadle.recipe.housekeeping import Otel
from treadle.training.hooks.base import Hook, RunInfo, Sink
from treadle.training.hooks.pace import GarbageHook, SlownessHook
from treadle.training.hooks.probe import ProbeHook, Rerun
from treadle.training.hooks.profiler import ProfilerHook
from treadle.training.hooks.progress import ProgressSink
from treadle.training.hooks.trackers import ForgivingSink, TensorBoardSink, WandbSink


def open_sinks(run: RunInfo) -> list[Sink]:
    """The readers of the metrics. None of them raises."""
    if run.rank != 0:
        return []
    logging = run.recipe.logging
    sinks: list[Sink] = [ForgivingSink("The progress display", lambda: ProgressSink(run))]
    if logging.tensorboard:
        sinks.append(ForgivingSink("TensorBoard", lambda: TensorBoardSink(run)))
    if (wandb := logging.wandb) is not None:
        sinks.append(ForgivingSink("Weights & Biases", lambda: WandbSink(run, wandb)))
    if (otel := logging.otel) is not None:
        sinks.append(ForgivingSink("OpenTelemetry", lambda: _open_otel(run, otel)))
    return sinks


def _open_otel(run: RunInfo, options: Otel) -> Sink:
    from treadle.training.hooks.otel import OtelSink  # It needs an extra.

    return OtelSink(run, options)


def watch_hooks(run: RunInfo, model: nn.Module, rerun: Rerun) -> list[Hook]:
    logging = run.recipe.logging
    hooks: list[Hook] = [SlownessHook(run)]
    if logging.gc_every is not None:
        hooks.append(GarbageHook(logging.gc_every))
    if logging.profile is not None:
        hooks.append(ProfilerHook(run, logging.profile))
    if logging.probe_every is not None:
        hooks.append(ProbeHook(run, logging.probe_every, model, rerun))
    return hooks
