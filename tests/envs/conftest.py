import pytest

from tests.envs.openenv_server import serving


@pytest.fixture(scope="module")
def openenv_url():
    with serving() as url:
        yield url
