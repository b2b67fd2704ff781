"""The embedded engine. tests/vllm runs the same contract on a real vLLM."""

import pytest

from agentrl.engines.embedded.engine import EmbeddedEngine
from tests.engines.contract import EngineContract, Subject, save_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("contract"))


class TestEmbedded(EngineContract):
    @pytest.fixture
    def subject(self, folder):
        engine = EmbeddedEngine.load(folder, device="cpu", dtype="float32")

        async def busy():
            return bool(engine._callers)

        return Subject(engine, engine.update_weights, busy)
