import pytest

pytest.register_assert_rewrite("tests.engines.contract", "tests.vllm.recording")
