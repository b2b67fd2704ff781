"""The real vLLM that `make test-vllm` installs."""

import os
import re
from pathlib import Path

import httpx
import psutil

from agentrl.engines.vllm.server import Launch

PYTHON = os.environ.get("AGENTRL_TEST_VLLM", str(Path(__file__).parents[2] / ".venv/vllm/bin/python"))


def launch(model, **options):
    defaults = {"python": PYTHON, "threads": 1, "dtype": "float32", "cache_gb": 0.5, "max_tokens": 2048}
    return Launch(model=model, **defaults | options)


async def requests_held(client):
    async with httpx.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"{client.url}/metrics")).text
    counts = re.findall(r"^vllm:num_requests_(?:running|waiting)\{.* (\S+)$", text, re.MULTILINE)
    assert len(counts) == 2
    return sum(map(float, counts))


def family(pid):
    """Every live process in the session that `pid` began."""
    found = []
    for process in psutil.process_iter():
        try:
            if os.getsid(process.pid) == pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
        except (OSError, psutil.Error):
            continue
    return found
