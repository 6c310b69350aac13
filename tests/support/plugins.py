"""The example plug-ins, and plug-ins that tests write."""

import textwrap

from support.paths import ROOT

LION, BLOCK, PENALTY = EXAMPLES = [
    ROOT / "examples" / "plugins" / f"{name}.py"
    for name in ("lion", "squared_relu", "state_penalty")
]
ALL_THREE = ["optimizer.name=lion", "model.block.name=squared_relu", "objective.name=state_penalty"]


def plugin_flags(*files):
    return [f"--plugin={file}" for file in files]


def write_plugin(path, source):
    path.write_text("import treadle\n" + textwrap.dedent(source))
    return path


def write_recipe(recipe, folder):
    (folder / "recipe.yaml").write_text(recipe.to_yaml())
    return folder / "recipe.yaml"
