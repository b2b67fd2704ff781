import asyncio

import pytest

from agentrl.store import LocalStore, ShardedStore


@pytest.fixture(scope="session", params=["local", "sharded"])
def open_store(request):
    """Opens either form of the store."""
    if request.param == "local":
        return LocalStore.open
    request.getfixturevalue("ray_session")
    return ShardedStore.open


@pytest.fixture(scope="session")
def long_lived_store(open_store, tmp_path_factory):
    """Shared, since shards take seconds to start."""
    folder = tmp_path_factory.mktemp("store")
    opened = asyncio.run(open_store(folder))
    yield opened, folder
    asyncio.run(opened.close())


@pytest.fixture
async def store(long_lived_store):
    """Each form of the store in turn, empty."""
    opened, _ = long_lived_store
    yield opened
    for partition in ("default", "other", "episodes", "pixels", "blobs"):
        await opened.clear(partition)
    assert (await opened.stats()).rows == 0
