"""Headless Chromium on `agentrl view`, over runs that were really trained."""

import json
import math
import re

import pytest
from transformers import AutoTokenizer

from agentrl.store import Episodes, LocalStore, read_episodes
from tests.viewer.kit import HOSTILE, has_browser, new_run, open_browser, put, said, viewing

pytestmark = pytest.mark.skipif(not has_browser(), reason="needs chromium and chromedriver on PATH")


class Tab:
    def __init__(self, browser, url):
        self.browser, self.url = browser, url

    def open(self, path):
        self.browser.get(f"{self.url}/{path}")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.browser.execute_script(script, selector)

    def press(self, keys):
        self.browser.switch_to.active_element.send_keys(keys)

    def until(self, condition):
        from selenium.common import WebDriverException
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.browser, 30, 0.05, [WebDriverException]).until(lambda _: condition())

    def at(self, pattern):
        ready = "return document.readyState == 'complete' ? location.href : ''"
        self.until(lambda: re.search(pattern, self.browser.execute_script(ready)))


@pytest.fixture(scope="module")
def window(runs):
    with viewing(runs) as url, open_browser() as browser:
        browser.set_window_size(1300, 900)
        yield Tab(browser, url)


@pytest.fixture
def tab(window):
    """No page may raise, or try what its policy forbids."""
    yield window
    assert [line for line in window.browser.get_log("browser") if line["source"] != "network"] == []


def test_curves_overlay_runs_and_lead_to_a_steps_episodes(tab, runs):
    tab.open("")
    titles = tab.each("figcaption span")
    wanted = ["Reward", "Held-out reward", "KL to the reference", "Entropy", "Tokens per episode"]
    assert {*wanted, "Seconds per stage: first", "Seconds per stage: second"} <= set(titles)
    assert tab.each("figure:first-child polyline", "e.points.length") == [3, 2]
    last = json.loads((runs / "first/metrics.jsonl").read_text().splitlines()[-1])
    assert float(tab.find("figure .legend b").text) == pytest.approx(last["reward"], rel=1e-3)

    tab.find("[name=show][value=first]").click()
    tab.at(r"curves\?show=second&show=third$")
    assert tab.each("figure:first-child polyline", "e.points.length") == [2]
    assert "KL to the reference" not in tab.each("figcaption span")
    tab.press("a")
    tab.at("all=1")
    assert "grad_norm" in tab.each("figcaption span")
    tab.find("figure:first-child .readout:last-child rect").click()
    tab.at(r"episodes\?run=second&step=2")
    assert tab.each("td.step") == ["2"] * 8
    tab.open("curves")
    tab.find("figure:nth-child(2) .readout:last-child rect").click()
    tab.at(r"episodes\?run=first&set=held-out&step=3")


def test_the_table_filters_and_sorts_by_keyboard(tab, runs):
    stored = list(read_episodes(runs / "first/store"))
    tab.open("episodes")
    assert tab.find("#count").text == "96 episodes" and tab.each("td.step") == ["3"] * 32 + ["2"] * 18
    tab.press("]")
    tab.at("page=2")
    assert len(tab.each("[data-row]")) == 46

    tab.press("/")
    tab.press("YES\n")
    tab.at(r"episodes\?run=first&text=YES$")
    saying = [each for each in stored if "yes" in each.trajectory.final_answer]
    assert saying and set(tab.each("[data-row]")) == {each.key for each in saying}
    assert tab.each(".excerpt mark") == ["yes"] * len(saying)

    tab.open("episodes?step=2..")
    tab.browser.find_element("link text", "Reward").click()
    tab.at("step=2...*sort=-reward")
    rewards = sorted((each.trajectory.reward for each in stored if each.tags["step"] >= 2), reverse=True)
    assert [float(text) for text in tab.each("td.reward")] == rewards[:50]
    keys = tab.each("[data-row]")
    for key in "jjjk\n":
        tab.press(key)
    tab.at(r"episode\?")
    assert tab.find("h1").text == keys[1]
    tab.press("]")
    tab.at(f"id={keys[2]}")

    tab.open("episodes")
    tab.find("[name=stop] [value=timeout]").click()
    tab.at("stop=timeout")
    assert tab.find(".empty h1").text == "No episode matches"


def test_tokens_show_the_stored_mask_logprobs_and_advantage(tab, runs):
    stored = list(read_episodes(runs / "first/store"))
    best = max(stored, key=lambda each: each.trajectory.reward)
    [segment], words = best.trajectory.segments, AutoTokenizer.from_pretrained(runs / "toy")
    tab.open(f"episode?id={best.key}")
    assert tab.each(".message.assistant .text") == [best.trajectory.messages[-1]["content"]]
    assert [text.strip() for text in tab.each(".sequence > *")] == words.convert_ids_to_tokens(segment.ids)
    assert tab.each(".sequence > *", "+(e.tagName == 'MARK')") == segment.mask
    shown = [float(re.search(r"logprob (\S+)", title)[1]) for title in tab.each(".sequence mark", "e.title")]
    assert shown == pytest.approx(segment.logprobs[-len(shown) :], rel=1e-3)
    assert all(float(re.search(r"advantage ([^,]+)", title)[1]) > 0 for title in tab.each(".sequence mark", "e.title"))

    colours = []
    for mode in ("logprob", "advantage", "mask"):
        tab.press("m")
        tab.at(f"colour={mode}")
        colours.append(tab.each(".sequence mark", "getComputedStyle(e).backgroundColor")[0])
    assert len(set(colours)) == 3
    tab.open(f"episode?id={best.key}&colour=advantage")
    assert tab.each(".sequence mark", "getComputedStyle(e).backgroundColor")[0] == colours[1]

    tab.press("g")
    tab.at(r"group\?")
    group = [each for each in stored if each.tags["group"] == best.tags["group"]]
    assert set(tab.each(".columns .heading")) == {each.key for each in group}
    assert tab.each(".opening .text") == [best.task["prompt"]] and not tab.each(".columns .user")
    lefts, tops = (tab.each(".columns > *", f"e.offset{side}") for side in ("Left", "Top"))
    assert lefts[0] < lefts[1] and tops[0] == tops[1]
    advantages = [float(text.split()[1]) for text in tab.each(".columns .fact") if text.startswith("advantage")]
    assert len(advantages) == 8 and math.isclose(sum(advantages), 0, abs_tol=0.01)


def test_held_out_episodes_are_listed(tab, runs):
    rows = [json.loads(line) for line in (runs / "first/completions.jsonl").read_text().splitlines()]
    tab.open("curves")
    tab.press("h")
    tab.at("set=held-out")
    assert tab.find("#count").text == f"{len(rows)} episodes"
    tab.find(".excerpt").click()
    tab.at(r"episode\?.*step-3/")
    assert "no tokens" in tab.find("main").text and tab.each(".message.assistant")


def test_text_stays_text_and_only_raster_images_show(tab):
    tab.open("episodes?run=third&errors=yes&text=thinking")
    tab.find("[data-row]").click()
    tab.at(r"episode\?")
    assert tab.each(".call") == [f"{HOSTILE} {HOSTILE}"] and tab.each(".reasoning .text") == [f"thinking {HOSTILE}"]
    assert r"\ud800 \u202e \x1b" in tab.each(".text")
    assert tab.each("img", "e.naturalWidth") == [7] and "--tokenizer" in tab.find("main").text
    pages = [tab.browser.current_url, tab.find("[data-key=g]").get_attribute("href")]
    paths = ["curves", "episodes?run=third", *(f"episodes?{name}={HOSTILE}" for name in ("text", "step", "run"))]
    for address in pages + [f"{tab.url}/{path}" for path in paths]:
        tab.browser.get(address)
        assert "<img class=injected" in tab.browser.page_source.replace("&lt;", "<") and not tab.each(".injected")
        loaded = tab.browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
        assert loaded and all(name.startswith(tab.url) for name in loaded)


def test_pages_fit_a_phone_and_follow_the_dark_theme(tab):
    emulate = tab.browser.execute_cdp_cmd
    metrics = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    emulate("Emulation.setDeviceMetricsOverride", metrics)
    emulate("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]})
    try:
        for path in ("curves", "episodes", "episodes?run=third", "episode?id=train-0/0", "group?id=train-0"):
            tab.open(path)
            assert tab.each("html", "e.scrollWidth <= e.clientWidth") == [True], path
        assert tab.each("body", "getComputedStyle(e).backgroundColor") == ["rgb(16, 19, 24)"]
    finally:
        emulate("Emulation.clearDeviceMetricsOverride", {})
        emulate("Emulation.setEmulatedMedia", {"features": []})


async def test_an_open_page_follows_a_live_run(tab, tmp_path):
    with viewing(new_run(tmp_path / "live")) as url:
        tab.browser.get(url)
        assert tab.find(".empty h1").text == "No episodes yet"
        async with await LocalStore.open(tmp_path / "live/store") as store:
            await put(Episodes(store), "train-0/0", said())
            tab.until(lambda: tab.each("[data-row]") == ["train-0/0"])
    tab.until(lambda: tab.find("#offline").is_displayed())
