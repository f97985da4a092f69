"""Reads W&B's offline files, which are LevelDB logs of protobuf records."""

import json
import struct
from dataclasses import dataclass

BLOCK, HEADER = 32768, 7


@dataclass
class OfflineRun:
    run: object
    config: dict
    history: list
    records: list

    def all(self, kind):
        return [getattr(r, kind) for r in self.records if r.WhichOneof("record_type") == kind]

    @property
    def rows(self):
        """The history without W&B's own keys and the table of samples."""
        rows = [row for row in self.history if not any(key.startswith("samples") for key in row)]
        return [{k: v for k, v in row.items() if not k.startswith("_")} for row in rows]


def offline_run(folder):
    """The one offline run in a run folder."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = (folder.path / "wandb").glob("offline-run-*/*.wandb")
    found = OfflineRun(None, {}, [], [Record.FromString(raw) for raw in _payloads(file)])
    found.run = found.all("run")[0]
    found.config = _values(found.run.config.update)
    found.history = [_values(record.item) for record in found.all("history")]
    return found


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _payloads(file):
    data, at, pending = file.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if (left := BLOCK - at % BLOCK) < HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield pending
            pending = b""
