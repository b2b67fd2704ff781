import asyncio

import PIL.Image
import pytest

import agentrl
from agentrl.images import data_url
from agentrl.store import Episodes, LocalStore
from tests.commands.toy import save_model, toy_recipe
from tests.viewer.kit import HOSTILE, new_run, put, said


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder of runs: two that were trained, and one whose every text tries to be markup."""
    folder = tmp_path_factory.mktemp("viewed")
    model = save_model(folder / "toy")
    agentrl.train(toy_recipe(model, steps=3, groups_per_step=4, group_size=8, kl_coef=0.05), folder / "first")
    agentrl.train(toy_recipe(model, steps=2, groups_per_step=2, group_size=4, seed=1), folder / "second")
    asyncio.run(write_hostile(new_run(folder / "third", model=HOSTILE)))
    return folder


async def write_hostile(folder):
    picture = data_url(PIL.Image.new("RGB", (7, 5), "red"), allow_paths=False, allow_urls=False)
    urls = [picture, "data:image/svg+xml;base64,PHN2Zy8+", "/picture.png", f"data:image/png;base64,{HOSTILE}"]
    call = {"id": "a", "type": "function", "function": {"name": HOSTILE, "arguments": HOSTILE}}
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": HOSTILE}, *images]},
        {"role": HOSTILE, "content": "\ud800 \u202e \x1b"},
        {"role": "assistant", "content": HOSTILE, "reasoning_content": f"thinking {HOSTILE}", "tool_calls": [call]},
        {"role": "tool", "name": HOSTILE, "tool_call_id": "a", "content": HOSTILE},
    ]
    trajectory = said(messages=messages, stop="error", error=HOSTILE, counters={HOSTILE: 1, "tool_errors": 1})
    async with await LocalStore.open(folder / "store") as store:
        await put(Episodes(store), f"{HOSTILE}/0", trajectory, {HOSTILE: HOSTILE}, rewards={HOSTILE: 1})
