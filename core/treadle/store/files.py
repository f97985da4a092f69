"""The writes of `treadle.files`, under the name by which run folders' code imports them."""

from treadle.files import Guard, sync_folder, write_json, write_text

__all__ = ["Guard", "sync_folder", "write_json", "write_text"]
