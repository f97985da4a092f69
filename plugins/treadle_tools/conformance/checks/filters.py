"""Checks of a filter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.contracts.dataset import Workspace
from treadle.contracts.filter import DuplicateFilter, Filter
from treadle.data import DocumentDataset, Part, digest
from treadle.errors import Refused
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Fault
from treadle_tools.conformance.trial import sample_documents
from treadle_tools.preparing.filtering.together import filtered_parts

_ODD_TEXTS = (
    "a", " ", "\n\n", "0 " * 5000, "?!", "时钟上升沿触发寄存器。", "مرحبا 👩‍🔬", "\x1b[31mred\r\n",
    "module m(input a, output y);\n\tassign y = ~a;\nendmodule\n",
)  # fmt: skip


def takes_any_text(bench: Bench) -> None:
    loaded = _loaded(bench)
    for text in ("", *_ODD_TEXTS):  # A message of a chat may be empty.
        try:
            new = loaded.rewrite(text)
            stays = loaded.keep(new) if new else False
        except Exception as error:
            raise Fault(f"on {text[:40]!r} it raises {type(error).__name__}: {error}") from None
        if not isinstance(new, str):
            raise Fault(f"`rewrite` gives {new!r:.40} for {text[:40]!r}. It must give text.")
        if stays is None:
            raise Fault(f"`keep` gives None for {text[:40]!r}. It must give True or False.")


def answers_from_the_text_alone(bench: Bench) -> None:
    texts = [*sample_documents(60), *_ODD_TEXTS]
    answers: dict[str, Any] = {}
    for seed, order in enumerate((texts + texts, texts[::-1])):
        with runs.global_seed(seed):
            loaded = _loaded(bench)
            for text in order:
                answer = _answer(loaded, text)
                if answers.setdefault(text, answer) != answer:
                    raise Fault(
                        f"its answer for {text[:40]!r} depends on earlier documents or on chance, "
                        "so the data would change with the number of workers. To compare "
                        "documents, subclass DuplicateFilter."
                    )


def is_independent_of_workers(bench: Bench) -> None:
    texts = [*sample_documents(100), *_ODD_TEXTS, *sample_documents(20)]
    results = []
    for workers, pieces in ((1, 1), (2, 5)):
        corpus = _Corpus(texts=texts, pieces=pieces, filters={"trial": bench.fresh()})
        workspace = Workspace(cache=bench.folder / f"cache-{workers}", workers=workers)
        try:
            with runs.global_seed(workers):
                parts, _ = filtered_parts(corpus, workspace)
        except Refused as error:
            raise Fault(str(error)) from None
        results.append([text for part in parts for text in part.documents()])
    if results[0] != results[1]:
        raise Fault("two workers leave other documents than one does.")


def _loaded(bench: Bench) -> Filter:
    fresh: Filter = bench.fresh()
    fresh.load(Workspace(cache=bench.folder / "cache"))
    return fresh


def _answer(loaded: Filter, text: str) -> tuple[str, bool, bytes | None]:
    sketch = loaded.sketch(text) if isinstance(loaded, DuplicateFilter) else None
    return loaded.rewrite(text), bool(loaded.keep(text)), sketch


@dataclass(kw_only=True)
class _Corpus(DocumentDataset):
    texts: Sequence[str]
    pieces: int

    def parts(self, workspace: Workspace) -> list[Part]:
        size = -(-len(self.texts) // self.pieces)
        starts = range(0, len(self.texts), size)
        return [_part(self.texts[start : start + size]) for start in starts]


def _part(texts: Sequence[str]) -> Part:
    return Part(key=lambda: digest(texts), documents=lambda: texts, size=sum(map(len, texts)))


CHECKS = (
    runs.passes_preflight,
    takes_any_text,
    answers_from_the_text_alone,
    is_independent_of_workers,
    runs.trains,
)
