"""What the users of each objective look at: its metrics over the run, and before and after it."""

from collections.abc import Sequence

from treadle.reports import page
from treadle.reports.curves import Curves
from treadle.reports.page import Html
from treadle.reports.run_data import RunData

# By objective: the section's title, and those of its metrics.
_SECTIONS = {
    "dpo": (
        "Preferences",
        {
            "accuracy": "Preference accuracy",
            "margin": "Reward margin",
            "chosen_reward": "Reward of the chosen answers",
            "rejected_reward": "Reward of the rejected answers",
            "ranking_accuracy": "Accuracy without the reference",
        },
    ),
    "distill": (
        "Distillation",
        {"divergence": "Divergence from the teacher", "teacher_loss": "The teacher's own loss"},
    ),
    "grpo": (
        "Rewards",
        {
            "reward": "Reward",
            "answer_tokens": "Tokens in an answer",
            "truncated": "Share of answers that were cut off",
            "tied_groups": "Share of groups with equal rewards",
            "kl": "Divergence from the reference",
        },
    ),
}


def objective_sections(runs: Sequence[RunData], curves: Curves) -> list[Html]:
    sections = []
    for name, (title, usual) in _SECTIONS.items():
        if own := [run for run in runs if run.settings.get("objective.name") == name]:
            terms = (term for run in own for term in run.names_under("reward/"))
            metrics = usual | {f"reward/{term}": f"Reward: {term}" for term in terms}
            plots = (plot for key in metrics for plot in curves.both_splits(metrics[key], key))
            table = _before_and_after(own, metrics, is_named=len(runs) > 1)
            sections.append(page.section(title, table, page.grid(*plots)))
    return sections


def _before_and_after(runs: Sequence[RunData], metrics: dict[str, str], *, is_named: bool) -> Html:
    """Both on the rows of the periodic validation."""
    rows = []
    for run in runs:
        before, step = run.last("initial_val_metrics") or {}, run.last("model_step")
        after = next((record for record in run.records if record["step"] == step), {})
        for key, title in metrics.items():
            values = before.get(f"val_{key}"), after.get(f"val_{key}")
            if values != (None, None):
                rows.append([run.name, title, *values])
    first = 0 if is_named else 1
    return page.table(["run", "held out", "before", "after"][first:], [row[first:] for row in rows])
