"""Episodes and groups, in a browser."""

import math
import re

import pytest
from selenium.webdriver import Keys
from transformers import AutoTokenizer

import agentrl
from agentrl.store import read_episodes
from agentrl.store.catalog import Catalog
from tests.viewer.kit import HOSTILE
from tests.viewer.real_runs import COMPACTED_AFTER, FAILING_TURN, TURNS


def test_tokens_show_the_stored_mask_logprobs_and_advantage(tab, runs):
    stored = list(read_episodes(runs / "first/store"))
    best = max(stored, key=lambda each: each.trajectory.reward)
    [segment], words = best.trajectory.segments, AutoTokenizer.from_pretrained(runs / "toy")
    tab.open(f"episode?id={best.key}")
    assert tab.each(".message.assistant .text") == [best.trajectory.messages[-1]["content"]]
    assert [text.strip() for text in tab.each(".sequence > *")] == words.convert_ids_to_tokens(segment.ids)
    assert tab.each(".sequence > *", "+(e.tagName == 'MARK')") == segment.mask
    titles = tab.each(".sequence mark", "e.title")
    shown = [float(re.search(r"logprob (\S+)", title)[1]) for title in titles]
    assert shown == pytest.approx(segment.logprobs[-len(shown) :], rel=1e-3)
    assert all(float(re.search(r"advantage ([^,]+)", title)[1]) > 0 for title in titles)

    tab.each(".sequence", "e.focus()")
    tab.press(Keys.END)
    assert tab.text("#token").endswith(titles[-1])
    tab.point(*tab.middle(".sequence span"), click=True, kind="touch")
    tab.shows("#token", f"#0, id {segment.ids[0]}")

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


def test_text_stays_text_and_only_raster_images_show(tab):
    tab.open("episodes?run=third&errors=yes&text=thinking")
    tab.find("[data-row]").click()
    tab.at(r"episode\?")
    assert tab.each(".call > *") == [HOSTILE] * 2 and tab.each(".reasoning .text") == [f"thinking {HOSTILE}"]
    assert r"\ud800 \u202e \x1b" in tab.each(".text")
    assert tab.each("img", "e.naturalWidth") == [7] and "--tokenizer" in tab.text("main")
    pages = [tab.browser.current_url, tab.find("[data-key=g]").get_attribute("href")]
    paths = ["curves", "tasks?run=third", f"episodes?run=third&text={HOSTILE[:20]}", f"episodes?step={HOSTILE}"]
    for address in pages + [f"{tab.url}/{path}" for path in paths]:
        tab.browser.get(address)
        assert "<img class=injected" in tab.browser.page_source.replace("&lt;", "<") and not tab.each(".injected")
        loaded = tab.browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
        assert loaded and all(name.startswith(tab.url) for name in loaded)


def with_advantages(run):
    catalog = Catalog(run / "store")
    list(catalog.update())
    return list(map(catalog.episode, catalog.entries))


def episode_that(run, compacts):
    return next(found for found in with_advantages(run) if found[0].task["compacts"] == compacts)


def test_a_group_with_branches_is_a_tree_with_each_turns_advantage(tab_on, branching_run):
    episodes, trained = {}, {}
    for episode, advantages in with_advantages(branching_run):
        [segment] = episode.trajectory.segments
        episodes[episode.key] = episode
        own = [(number, turn) for number, turn in enumerate(episode.trajectory.turns, 1) if not turn.shared]
        trained[episode.key] = {number: advantages[sum(segment.mask[: turn.start])] for number, turn in own}
    assert any(len(set(turns.values())) > 1 for turns in trained.values())

    tab = tab_on(branching_run)
    tab.open("group?id=train-0")
    rows = tab.each(".tree tbody tr", "[...e.cells].map(cell => [cell.textContent, cell.className])")
    assert sorted(name for (name, _), *_ in rows) == sorted(episodes)
    root = None
    for (name, _), _, *cells in rows:
        tags = episodes[name].tags
        shown = {number: float(text) for number, (text, _) in enumerate(cells, 1) if text}
        assert shown == pytest.approx(trained[name], abs=0.0051)
        elbows = [number for number, (_, classes) in enumerate(cells, 1) if "elbow" in classes]
        if "parent" in tags:
            assert tags["parent"] == root and elbows == [tags["shared_turns"]]
        else:
            root = name
            assert not elbows

    name = tab.each(".tree .branch th")[0]
    tab.find(".tree .branch .cell a").click()
    tab.at(r"episode\?.*#turn-")
    tags = episodes[name].tags
    assert tab.text(".bar .fork") == f"branch of {tags['parent']}"
    shown = [float(text) for text in tab.each(".turn .advantage")]
    assert shown == pytest.approx(list(trained[name].values()), rel=1e-3)
    assert len(tab.each("mark.shared")) == tags["shared_tokens"]

    row = agentrl.Run.load(branching_run).metrics[-1]
    tab.open("episodes?step=1")
    assert float(tab.text("#mean").split()[2]) == pytest.approx(row["reward"], rel=1e-3)
    assert sum(map(int, tab.each("td.sampled_tokens"))) == row["sampled_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("compacts", [False, True])
def test_every_turn_of_a_long_episode_can_be_read_and_reached(tab_on, thinking_run, compacts):
    episode, advantages = episode_that(thinking_run, compacts)
    assert len(episode.trajectory.segments) == TURNS
    tab = tab_on(thinking_run)
    tab.open(f"episode?id={episode.key}")
    numbers = range(1, TURNS + 1)
    assert tab.each(".turn .command") == [f'cat "{turn}.md"' for turn in numbers]
    assert [text.strip() for text in tab.each(".turn .reasoning .text")] == [f"On to {turn}." for turn in numbers]
    assert [float(text) for text in tab.each(".turn .advantage")] == pytest.approx([advantages[0]] * TURNS, rel=1e-3)
    afresh = [f"turn-{turn + 1}" for turn in COMPACTED_AFTER if compacts]
    assert tab.each(".turn:has(.fork)", "e.id") == afresh
    assert (
        tab.text(".conversation").count(episode.task["prompt"]) == 1 == tab.text(".sequence").count("<tools></tools>")
    )
    assert tab.each("html", "e.scrollHeight")[0] < 700 * TURNS

    tab.press("f")
    assert tab.each(":focus", "e.id") == [f"turn-{FAILING_TURN}"] and tab.each(".failure") == ["exit code 1"]
    tab.press("jjk")
    assert tab.each(":focus", "e.id") == [f"turn-{FAILING_TURN + 1}"]
    tab.find(".outline [href='#turn-27']").click()
    tab.until(lambda: 0 <= tab.each("#turn-27", "e.getBoundingClientRect().top")[0] < 100)
    tab.find("#turn-27 .more").click()
    tab.at("turn=27")
    assert "On to 27." in "".join(tab.each("#turn-27 mark"))


@pytest.mark.slow
def test_a_search_finds_the_turns_before_a_compaction(tab_on, thinking_run):
    tab = tab_on(thinking_run)
    tab.open('episodes?text=cat "9.md"')
    assert tab.text("#count") == "4 episodes"
    tab.find(f"[data-row][href*='{episode_that(thinking_run, compacts=True)[0].key}']").click()
    tab.at(r"episode\?")
    assert tab.each(".turn:has([data-found])", "e.id") == ["turn-9"]
    assert tab.each("[data-found]", "(box => 0 < box.top && box.bottom < innerHeight)(e.getBoundingClientRect())") == [
        True
    ]


@pytest.mark.slow
def test_a_run_on_ray_shows_its_seats(tab_on, ray_run):
    row = agentrl.Run.load(ray_run).metrics[-1]
    tab = tab_on(ray_run)
    tab.open("curves")
    assert {"role/pro/reward", "role/anti/reward"} <= set(tab.each("figcaption span"))
    tab.open("episodes?step=2")
    assert tab.text("#count") == "8 episodes with 16 seats"
    assert float(tab.text("#mean").split()[2]) == pytest.approx(row["reward"], rel=1e-3)
    tab.find("[name=role] [value=pro]").click()
    tab.at("role=pro")
    assert float(tab.text("#mean").split()[2]) == pytest.approx(row["role/pro/reward"], rel=1e-3)
    tab.find(".group").click()
    tab.at(r"group\?")
    assert [name.split("/")[-1] for name in tab.each(".tree tbody th")] == ["anti"] * 4 + ["pro"] * 4
    tab.find(".tree tr:last-child .cell:last-child a").click()
    tab.at("/pro.*#turn-3")
    assert "role pro" in tab.text(".facts") and "The seat host" in tab.text(".untrained")


@pytest.mark.slow
def test_the_groups_of_one_served_id_stay_apart(tab_on, served_run):
    tab = tab_on(served_run)
    tab.open("episodes")
    groups = []
    for link in tab.each(".group", "e.href")[::2]:
        tab.browser.get(link)
        groups.append(tab.each(".columns .fact:first-child b"))
    assert groups == [["7", "6"], ["5", "4"], ["3", "2"], ["1", "0"]] and "3 other groups" in tab.text("#others")


@pytest.mark.slow
def test_pages_fit_a_narrow_window(tab, tab_on, thinking_run):
    shared = ["curves", "episodes", "tasks", "episode?id=train-0/0", "group?id=train-0"]
    width = 360 if tab.browser.name == "chrome" else 500  # Firefox's window gets no narrower
    with tab.resized(width):
        for each, paths in ((tab, [*shared, "episodes?run=third"]), (tab_on(thinking_run), shared)):
            for path in paths:
                each.open(path)
                assert each.each("html", f"e.scrollWidth <= e.clientWidth && innerWidth == {width}") == [True], path
