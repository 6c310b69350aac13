"""The training loop. Features attach through a worker's actions and through hooks."""

from collections.abc import Callable, Sequence
from time import perf_counter

from treadle.checkpoint.manifest import RunState
from treadle.optim.timeline import Timeline
from treadle.training.feed import Feed
from treadle.training.graphed import GraphedSteps
from treadle.training.hooks.base import Hook, StepReport
from treadle.training.worker import Worker


def run_steps(
    worker: Worker,
    feed: Feed,
    timeline: Timeline,
    state: RunState,
    hooks: Sequence[Hook],
    should_stop: Callable[[int], bool],
) -> None:
    """Advance `state` to the timeline's end, or until `should_stop`, on which all ranks agree."""
    learn = GraphedSteps(worker).learn if worker.is_graphed else worker.learn
    for step in range(state.step + 1, timeline.steps + 1):
        started = perf_counter()
        read = feed.take(step)
        data_seconds = perf_counter() - started
        worker.seed("passes", step, worker.readers.mine[0])
        work = worker.objective.plan_step(read)
        controls = timeline.at(step)

        for action in worker.actions:
            action.before_forward(controls)
        loss, grad_norm = learn(work, controls)
        for action in worker.actions:
            action.after_update(controls)

        state.step = step
        state.tokens += work.tokens
        is_last = should_stop(step) or step == timeline.steps
        seconds = perf_counter() - started
        report = StepReport(
            step, state.tokens, controls.lr, loss, grad_norm, seconds, data_seconds, is_last
        )
        worker.seed("hooks", step)
        for hook in hooks:
            hook.on_step(report)
        if report.is_last:
            return
