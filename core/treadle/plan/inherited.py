"""The tokenizer that a run takes over from `run.parent`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from treadle.config.resolved import Config
from treadle.contracts.tokenizer import Codec, Tokenizer
from treadle.errors import Refused
from treadle.store.checkpoints.catalog import parent_checkpoint
from treadle.store.folder import RunFolder


def inherited_codec(config: Config, tokenizer: Tokenizer) -> Codec | None:
    """The parent's codec, if the run inherits only weights or would fit the parent's again."""
    run = config.run
    if run.parent is None or not (run.inherit == "weights" or tokenizer.fits):
        return None
    if (own := RunFolder(config.dir).tokenizer).is_dir():  # The parent may be gone by now.
        return tokenizer.load(own)
    parent = RunFolder(parent_checkpoint(run.parent).path.parent.parent)
    if not parent.tokenizer.is_dir():
        return None
    theirs, ours = parent.config().tree["tokenizer"], config.tree["tokenizer"]
    if run.inherit == "all" and theirs != {key: ours.get(key) for key in theirs}:
        return None  # Other settings ask for another tokenizer, which preflight will refuse.
    try:
        return tokenizer.load(parent.tokenizer)
    except (Refused, OSError, ValueError, KeyError) as error:
        kind = theirs.get("_plugin_") or theirs["_target_"]
        raise Refused(
            f"tokenizer: {type(tokenizer).__name__} can't read the tokenizer of run.parent "
            f"({error}). Choose the kind that it had: {kind}"
        ) from None


@dataclass
class Ready(Tokenizer):
    """Stands for a tokenizer whose codec exists already."""

    codec: Codec

    def build(self, documents: Iterable[str]) -> Codec:
        return self.codec

    def load(self, folder: Path) -> Codec:
        return self.codec
