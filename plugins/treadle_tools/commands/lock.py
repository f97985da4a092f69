"""`treadle lock`."""

from __future__ import annotations

from treadle_tools.commands.arguments import (
    OverridesArgument,
    RecipeArgument,
)


def lock(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Write RECIPE.lock: the settings, versions and fingerprints that --locked insists on."""
    from treadle.job.job import Job
    from treadle_tools.chains.locking import ChainLock
    from treadle_tools.chains.resolved import ResolvedChain, resolve
    from treadle_tools.provenance.lock import write

    found = resolve(recipe, overrides or ())
    print(write(ChainLock(found) if isinstance(found, ResolvedChain) else Job(found), recipe))
