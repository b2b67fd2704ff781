import asyncio
from contextlib import ExitStack

import PIL.Image
import pytest

import agentrl
from agentrl.images import data_url
from agentrl.store import Episodes, LocalStore
from tests.commands.toy import save_model, toy_recipe
from tests.viewer import real_runs
from tests.viewer.browsers import PROGRAMS, WINDOW, Tab, has_browser, open_browser
from tests.viewer.kit import HOSTILE, new_run, put, said, viewing


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder of runs: two that were trained, and one whose every text tries to be markup."""
    folder = tmp_path_factory.mktemp("viewed")
    model = save_model(folder / "toy")
    agentrl.train(
        toy_recipe(model, steps=3, groups_per_step=4, group_size=8, kl_coef=0.05, pass_reward=0.5), folder / "first"
    )
    agentrl.train(toy_recipe(model, steps=2, groups_per_step=2, group_size=4, seed=1), folder / "second")
    asyncio.run(write_hostile(new_run(folder / "third", model=HOSTILE)))
    return folder


@pytest.fixture(scope="session")
def long_run(runs, tmp_path_factory):
    real_runs.train_long(str(runs / "toy"), folder := tmp_path_factory.mktemp("long"))
    return folder


@pytest.fixture(scope="session")
def messy_run(runs, tmp_path_factory):
    real_runs.train_messy(str(runs / "toy"), folder := tmp_path_factory.mktemp("messy"))
    return folder


@pytest.fixture(scope="session")
def thinking_run(tmp_path_factory):
    real_runs.train_thinking(folder := tmp_path_factory.mktemp("thinking") / "run")
    return folder


@pytest.fixture(scope="session")
def branching_run(runs, tmp_path_factory):
    real_runs.train_branching(str(runs / "toy"), folder := tmp_path_factory.mktemp("branching"))
    return folder


@pytest.fixture(scope="session")
def ray_run(runs, ray_session, tmp_path_factory):
    real_runs.train_on_ray(str(runs / "toy"), folder := tmp_path_factory.mktemp("ray"))
    return folder


@pytest.fixture(scope="session")
def served_run(runs, tmp_path_factory):
    asyncio.run(real_runs.serve_one_group_id(str(runs / "toy"), folder := tmp_path_factory.mktemp("served")))
    return folder


@pytest.fixture(scope="session", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request):
    if not has_browser(request.param):
        pytest.skip(f"needs {' and '.join(PROGRAMS[request.param])} on PATH")
    with open_browser(request.param) as opened:
        opened.set_window_size(*WINDOW)
        yield opened


@pytest.fixture
def checked_browser(browser):
    """No page may raise, or try what its policy forbids. Only Chromium's driver gives the console."""
    yield browser
    browser.get("about:blank")
    if browser.name == "chrome":
        assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


@pytest.fixture(scope="session")
def viewer_url(runs):
    with viewing(runs) as url:
        yield url


@pytest.fixture
def tab(checked_browser, viewer_url):
    """On a viewer of `runs`."""
    return Tab(checked_browser, viewer_url)


@pytest.fixture
def tab_on(checked_browser):
    """Starts a viewer of another folder."""
    with ExitStack() as viewers:
        yield lambda folder: Tab(checked_browser, viewers.enter_context(viewing(folder)), viewers.close)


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
    trajectory = said(messages=messages, stop="error", reward=0, error=HOSTILE, counters={HOSTILE: 1, "tool_errors": 1})
    async with await LocalStore.open(folder / "store") as store:
        await put(Episodes(store), f"{HOSTILE}/0", trajectory, {HOSTILE: HOSTILE}, rewards={HOSTILE: 1})
