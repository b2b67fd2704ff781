import pytest

from tests.commands.toy import save_model


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("toy"))
