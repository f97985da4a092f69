import pytest

from treadle.testing import check_plugin, plugins_of


@pytest.mark.parametrize("plugin", plugins_of("treadle-moe"))
def test_conformance(plugin):
    check_plugin(plugin).require()
