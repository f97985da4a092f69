"""Reads the wanted columns of Parquet and Arrow files."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from treadle import Refused
from treadle.data import MAX_DOCUMENT_BYTES
from treadle_plugins.datasets.decoding import is_too_large
from treadle_plugins.datasets.files import BLOCK, printable
from treadle_plugins.datasets.rows import INVALID_TEXT, Record, Row, Rows, matching

ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
PARQUET = b"PAR1"

_END_OF_STREAM = ARROW_STREAM + bytes(4)
_FIRST_FEATHER = b"FEA1"
_MOST_ROWS = 1024
_LIST_LEVEL = re.compile(r"\.(list\.(element|item)|bag\.array_element|array)(?=\.|$)")


@contextmanager
def _as_format(name: str, rows: Rows) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, EOFError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        advice = "It is damaged or cut short: fetch it again"
        if isinstance(error, NotImplementedError) or "encrypt" in str(error).lower():
            advice = "Write it again without that feature"
        cause = printable(str(error).strip())
        raise Refused(
            f"{printable(rows.source)}: can't be read as {name} ({cause}). {advice}."
        ) from None


def read_parquet(file: IO[bytes], rows: Rows) -> Iterator[Row]:
    import pyarrow.parquet

    with _as_format("Parquet", rows):
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True
        )
        leaves = [table.schema.column(index).path for index in range(len(table.schema))]
        chosen = _wanted_leaves(leaves, rows)
        columns = [leaves[leaf] for leaf in chosen]
        before = 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            size = sum(group.column(leaf).total_uncompressed_size for leaf in chosen)
            end = before + group.num_rows
            if group.num_rows and is_too_large(size // group.num_rows):
                if group.num_rows > 1:  # Skipping them all might cost rows that are sound.
                    raise Refused(
                        f"{rows.where(before + 1)}: the rows from here to {end} are on average "
                        f"over the limit of {MAX_DOCUMENT_BYTES // 10**6} MB. Cut them up."
                    )
                yield rows.too_large(before := end)
                continue
            step = min(max(group.num_rows * BLOCK // max(size, 1), 1), _MOST_ROWS)
            for batch in table.iter_batches(step, [index], columns, use_threads=False):
                yield from _records(batch, before, rows)
                before += len(batch)
            if before != end:
                raise EOFError(f"row group {index} doesn't hold the rows that it should")
        if before != table.metadata.num_rows:
            raise EOFError(f"it has {before:,} of its {table.metadata.num_rows:,} rows")


def _wanted_leaves(leaves: Sequence[str], rows: Rows) -> list[int]:
    """Parquet stores each leaf of a nested column apart, so only the wanted ones are read."""
    fields = [_LIST_LEVEL.sub("", leaf) for leaf in leaves]

    def holds(leaf: str, wanted: str) -> bool:
        leaf, wanted = f"{leaf.strip()}.".casefold(), f"{wanted.strip()}.".casefold()
        column, in_map, _ = leaf.partition(".key_value.")
        return leaf.startswith(wanted) or (bool(in_map) and wanted.startswith(f"{column}."))

    chosen = [i for i, leaf in enumerate(fields) if any(holds(leaf, each) for each in rows.fields)]
    if not chosen:
        raise rows.no_column(fields)
    return chosen


def read_arrow(file: IO[bytes], rows: Rows) -> Iterator[Row]:
    """Both of Arrow's forms: the stream that `datasets` writes, and the file (Feather)."""
    import pyarrow

    with _as_format("Arrow", rows):
        start = file.read(len(ARROW_FILE))
        if start.startswith(_FIRST_FEATHER):
            raise Refused(
                f"{printable(rows.source)}: this is version 1 of Feather, which isn't Arrow. Load "
                "it with pandas.read_feather, and save it with to_parquet."
            )
        is_file = start == ARROW_FILE
        file.seek(0)
        if is_file:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        names = reader.schema.names
        wanted = (name for field in rows.fields for name in (field, field.partition(".")[0]))
        found = {name for each in wanted if (name := matching(each, names)) is not None}
        if not found:
            raise rows.no_column(names)
        before = 0
        for whole in batches:
            batch = whole.select(sorted(map(names.index, found)))
            batch.validate(full=True)  # Arrow trusts offsets, and would crash on damaged ones.
            step = min(max(len(batch) * BLOCK // max(batch.nbytes, 1), 1), _MOST_ROWS)
            for first in range(0, len(batch), step):
                yield from _records(batch.slice(first, step), before + first, rows)
            before += len(batch)
        if not is_file:
            file.seek(-len(_END_OF_STREAM), io.SEEK_CUR)
            if file.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
                raise EOFError(f"after row {before:,}, it doesn't end as a stream should")


def _records(batch: Any, before: int, rows: Rows) -> Iterator[Row]:
    if len(batch) == 1 and is_too_large(batch.nbytes):
        yield rows.too_large(before + 1)
        return
    names = batch.schema.names
    try:
        columns = [column.to_pylist() for column in batch.columns]
    except UnicodeDecodeError as error:
        if len(batch) == 1:
            fault = f"invalid UTF-8 (byte {error.object[error.start]:#x})"
            yield rows.bad(before + 1, fault, INVALID_TEXT)
            return
        for index in range(len(batch)):
            yield from _records(batch.slice(index, 1), before + index, rows)
        return
    for number, values in enumerate(zip(*columns, strict=True), before + 1):
        yield Record(dict(zip(names, values, strict=True)), number, rows)
