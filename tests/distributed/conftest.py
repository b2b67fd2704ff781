from contextlib import closing

import pytest

from tests.distributed.driver import Driver


@pytest.fixture
def driver(tmp_path, tiny_model):
    pytest.importorskip("ray")
    with closing(Driver(tmp_path, tiny_model)) as driver:
        yield driver
