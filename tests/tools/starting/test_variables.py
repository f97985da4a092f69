import os
import tempfile

import pytest

from treadle import RunFolder
from treadle_tools.starting.entry import set_up_process


@pytest.mark.parametrize(
    ("inherited", "is_kept"),
    [(f"{tempfile.gettempdir()}/torchinductor_someone", False), ("/local/compiled", True)],
)
def test_compiled_code_goes_to_the_cache_unless_a_user_chose_a_folder(
    inherited, is_kept, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"TORCHINDUCTOR_CACHE_DIR": inherited})
    set_up_process(RunFolder(tmp_path / "run"), tmp_path)
    expected = inherited if is_kept else str(tmp_path / "compiled")
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected
