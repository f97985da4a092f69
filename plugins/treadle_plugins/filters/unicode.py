"""Text that was decoded wrongly, or that spells one character in several ways."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from treadle import Filter, Workspace

_SUSPECT = re.compile(r"[^\t\n\x20-\x7e]")


@dataclass(kw_only=True)
class Unicode(Filter):
    """Repairs mojibake (`cafÃ©` becomes `café`) with ftfy, and normalises the text.

    It also makes every line end a newline, and removes control codes and terminal colours. It
    leaves quotation marks, HTML entities and the full-width punctuation of Chinese as they are.
    """

    form: Literal["NFC", "NFKC"] | None = "NFC"
    """The normal form. NFKC also turns `²` into `2` and `，` into `,`, which loses meaning."""
    repair: bool = True
    """Whether to undo mojibake."""

    def version(self, workspace: Workspace) -> str:
        return version("ftfy")

    def load(self, workspace: Workspace) -> None:
        import ftfy  # noqa: F401  (once, and not in each worker)

    def rewrite(self, text: str) -> str:
        if not _SUSPECT.search(text):
            return text
        import ftfy

        config = ftfy.TextFixerConfig(
            unescape_html=False,
            uncurl_quotes=False,
            fix_character_width=False,
            fix_encoding=self.repair,
            normalization=self.form,
            explain=False,
        )
        # ftfy is slow and works a line at a time, so it is given only the lines that may need it.
        lines = text.replace("\r\n", "\n").split("\n")
        return "\n".join(
            ftfy.fix_text(line, config) if _SUSPECT.search(line) else line for line in lines
        )
