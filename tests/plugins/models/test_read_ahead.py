import random

import pytest

from treadle_plugins.models.huggingface.read_ahead import read_ahead


@pytest.mark.parametrize("size", [0, 1, 7, 8, 63, 1000])
def test_the_blocks_come_whole_and_in_order(size, tmp_path):
    (path := tmp_path / "file").write_bytes(content := random.Random(size).randbytes(size))
    assert b"".join(read_ahead(path, block=7)) == content
