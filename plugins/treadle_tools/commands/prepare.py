"""`treadle prepare`."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.console import log
from treadle.errors import TreadleError
from treadle.ranks import signals
from treadle_tools.commands.arguments import (
    OVERRIDES_FOLLOW,
    JsonOption,
    LockedOption,
    OverridesArgument,
    RecipeArgument,
    job_of,
    print_json,
)

if TYPE_CHECKING:
    from treadle.job.job import Job

app = typer.Typer()


@app.command(context_settings=OVERRIDES_FOLLOW)
def prepare(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only share I of N, counted from 0.")
    ] = None,
    locked: LockedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fit the tokenizer, encode the data into the cache, and download any starting weights."""
    with signals.interrupting():
        from treadle.job.stages import parse_shard

        share = parse_shard(shard) if shard is not None else None
        job = job_of(recipe, overrides, locked)
        job.check(slots=("data", "tokenizer"))
        job.prepare_data(share)
        if share is None:
            job.check(slots=("tokenizer",))  # Some findings need the tokens.
            _fetch_weights(job)
    assert job.plan.prepared is not None
    stores = job.plan.prepared.stores
    if share is not None:
        log.info(f"Share {shard} is done. Once all are, `prepare` or `train` joins them.")
    if as_json:
        print_json({"stores": [dataclasses.asdict(store) for store in stores]})
        return
    for split in dict.fromkeys(store.split for store in stores):
        own = [store for store in stores if store.split == split]
        documents, tokens = sum(s.documents for s in own), sum(s.tokens for s in own)
        place = os.path.commonpath([store.path for store in own])
        print(f"{split}: {documents:,} documents, {tokens:,} tokens, in {place}")


def _fetch_weights(job: Job) -> None:
    """So that nodes without a network can train. The data is of use even if this fails."""
    assert job.plan.codec is not None
    if job.plan.model.starts_pretrained:
        try:
            job.plan.model.prepare(job.plan.codec)
        except TreadleError as error:
            log.warning(f"The data is prepared, but training would stop at {error}")
