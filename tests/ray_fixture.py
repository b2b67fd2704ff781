"""One private Ray for the whole test session, started when a test first asks for it."""

import pytest

from agentrl.cluster import ray_cluster


@pytest.fixture(scope="session")
def ray_session():
    ray = pytest.importorskip("ray")
    with ray_cluster():
        yield ray
