"""A chain that measures `smollm2_dapt` as `smollm2_assistant` is measured, on the same documents.

docs/continual-pretraining.md has the command and the figures.
"""

from treadle import Chain
from treadle_recipes.smollm2_dapt import BASE, recipe


def steps():
    return {
        "adapt": recipe.override("data.split=98,1,1", "train.eval_tokens=4096"),
        "measure": Chain.Evaluate([BASE, "adapt"], held_out=["adapt"]),
    }


chain = Chain(steps)
