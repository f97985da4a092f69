"""`treadle lock`."""

from __future__ import annotations

from treadle_tools.commands.arguments import (
    OverridesArgument,
    RecipeArgument,
)


def lock(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Write RECIPE.lock: the settings, versions and fingerprints that --locked insists on."""
    from treadle.config.resolved import Config
    from treadle.job.job import Job
    from treadle_tools.provenance.lock import write

    print(write(Job(Config.resolve(recipe, overrides or ())), recipe))
