"""The prepare stage: documents, then the tokenizer, then tokens."""

import contextlib
import errno
from dataclasses import replace

from treadle.console import log
from treadle.contracts.dataset import Dataset, Prepared, Workspace
from treadle.contracts.tokenizer import Codec, Tokenizer
from treadle.data.cache import digest, drafted, locked, read_json
from treadle.data.progress import say
from treadle.errors import Failed, Refused
from treadle.files import write_json

_FORMAT = 1


def prepare_data(
    dataset: Dataset,
    tokenizer: Tokenizer,
    workspace: Workspace,
    kept: Codec | None = None,
    began_on: str | None = None,
) -> tuple[Codec, Prepared]:
    """Make the codec and prepare the data with it. Whatever the cache already holds is reused.

    `kept` is the codec that a run began with. It is used even if `tokenizer` now makes another.
    `began_on` is the fingerprint of that run's data, which an older Treadle may have misread.
    """
    try:
        workspace.cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(
            f"run.cache: can't make the folder {workspace.cache}: {error.strerror}. Choose another "
            "with run.cache=FOLDER."
        ) from None
    try:
        codec = dataset.adapt(_codec(dataset, tokenizer, workspace, kept))
        prepared = _prepared(dataset, codec, workspace, began_on)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not full and not str(error.filename).startswith(str(workspace.cache)):
            raise
        raise Failed(
            f"run.cache: can't write in {workspace.cache}: {error.strerror}. Finished pieces are "
            "kept: mend that and run the command again, or choose another run.cache."
        ) from None
    return codec, replace(prepared, notes=(*codec.notes, *prepared.notes))


def _prepared(
    dataset: Dataset, codec: Codec, workspace: Workspace, began_on: str | None
) -> Prepared:
    def as_it_began(fate: str) -> Prepared | None:
        with contextlib.suppress(Refused):
            earlier = dataset.prepare(codec, replace(workspace, shard=None, earlier=True))
            if earlier.fingerprint == began_on:
                log.warning(f"This run goes on with the data that it began with. A new run {fate}")
                return earlier
        return None

    try:
        prepared = dataset.prepare(codec, workspace)
    except Refused as error:
        if began_on and (earlier := as_it_began(f"would be refused: {error}")):
            return earlier
        raise
    if began_on in (None, prepared.fingerprint) or workspace.shard:
        return prepared
    return as_it_began("would find other documents in the same files.") or prepared


def _codec(
    dataset: Dataset, tokenizer: Tokenizer, workspace: Workspace, kept: Codec | None
) -> Codec:
    try:
        codec = _fitted(dataset, tokenizer, workspace) if tokenizer.fits else tokenizer.build(())
        if kept is None or kept.fingerprint() == codec.fingerprint():
            return codec
        fate = "would get other tokens from the same settings."
    except Refused as error:
        if kept is None:
            raise
        fate = f"would be refused: {error}"
    log.warning(f"This run goes on with the tokenizer that it began with. A new run {fate}")
    return kept


def _fitted(dataset: Dataset, tokenizer: Tokenizer, workspace: Workspace) -> Codec:
    sample = dataset.fit_sample(workspace, tokenizer.fit_bytes())
    if sample is None:
        raise Refused(
            f"tokenizer: {type(tokenizer).__name__} learns from text, but the data "
            f"({type(dataset).__name__}) is already tokenized. Name the tokenizer that it was made "
            "with: tokenizer=hf tokenizer.path=FOLDER_OR_HUB_NAME"
        )
    folder = workspace.cache / "tokenizers" / digest(_FORMAT, tokenizer.fit_key(), sample.key)
    if not folder.is_dir():
        with locked(folder, "fitting the tokenizer"):
            if not folder.is_dir():
                say("Fitting the tokenizer")
                built = tokenizer.build(sample.documents())
                with drafted(folder, folder.name) as draft:
                    (draft / "codec").mkdir()
                    built.save(draft / "codec")
                    write_json(draft / "fit.json", {"format": _FORMAT, "notes": built.notes})
    # Reloaded even when just built, so that the first run and later ones use the same codec.
    codec = tokenizer.load(folder / "codec")
    codec.notes = tuple((read_json(folder / "fit.json") or {}).get("notes", ()))
    return codec
