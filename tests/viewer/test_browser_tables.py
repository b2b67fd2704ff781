"""The tables of episodes and of tasks, in a browser."""

import json
import shutil
from collections import Counter, defaultdict

import pytest
from selenium.webdriver import Keys

import agentrl
from agentrl.store import Episodes, LocalStore, read_episodes
from tests.viewer.kit import new_run, put, said


def test_the_table_filters_and_sorts_by_keyboard(tab, runs):
    stored = list(read_episodes(runs / "first/store"))
    tab.open("episodes")
    assert tab.text("#count") == "96 episodes" and tab.each("td.step") == ["3"] * 32 + ["2"] * 18
    tab.press("]")
    tab.at("page=2")
    assert len(tab.each("[data-row]")) == 46

    tab.press("/YES" + Keys.ENTER)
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
    tab.press("jjjk" + Keys.ENTER)
    tab.at(r"episode\?")
    assert tab.find("h1").text == keys[1]
    tab.press("]")
    tab.at(f"id={keys[2]}")


def test_the_filters_agree_with_the_table_after_back(tab):
    tab.open("episodes?run=first")
    tab.find("[name=text]").send_keys("yes")
    tab.find("[name=stop] [value=timeout]").click()
    tab.at("text=yes&stop=timeout")
    assert tab.find(".empty h1").text == "No episode matches"
    tab.browser.back()
    tab.at("run=first$")
    tab.until(lambda: tab.each("[name=text], [name=stop]", "e.value") == ["", ""])
    assert tab.text("#count") == "96 episodes"
    tab.find("[name=step]").send_keys("1" + Keys.ENTER)
    tab.at(r"run=first&step=1$")


def test_tasks_are_listed_by_how_often_they_were_solved(tab, runs):
    solved = defaultdict(list)
    for episode in read_episodes(runs / "first/store"):
        solved[episode.task["prompt"], episode.tags["step"]].append(episode.trajectory.reward >= 0.5)
    tab.open("tasks")
    shown = tab.each(
        "tbody tr", "[e.querySelector('a').textContent, [...e.querySelectorAll('.cell')].map(c => c.firstChild?.title)]"
    )
    cells = {(prompt, step): cell for prompt, row in shown for step, cell in enumerate(row, 1) if cell}
    assert cells == {place: f"{sum(each)} of {len(each)}" for place, each in solved.items()}
    rates = [int(text.rstrip("%")) for text in tab.each("td.rate")]
    assert rates == sorted(rates) and rates[0] < rates[-1]
    tab.press("j" + Keys.ENTER)
    tab.at("task=")
    assert set(tab.each(".excerpt .note")) == {shown[0][0]}


@pytest.mark.slow
def test_a_step_lists_all_that_its_chart_counts(tab_on, messy_run):
    row = agentrl.Run.load(messy_run).metrics[1]
    stored = [each for each in read_episodes(messy_run / "store") if each.tags.get("taken")]
    tab = tab_on(messy_run)
    tab.open("episodes?step=1&sort=outcome")
    assert tab.text("#count") == f"{row['episodes']} episodes"
    assert float(tab.text("#mean").split()[2]) == pytest.approx(row["reward"], rel=1e-3)
    left_out, dropped = row["left_out_episodes"], sum(each.tags["step"] is None for each in stored)
    marks = [f"{row['failed_episodes'] - left_out} failed", f"{left_out} left out", f"{dropped} not trained on"]
    assert left_out and dropped > left_out and tab.each(".bar .fact") == marks
    tab.find(".bar .fact:nth-of-type(2)[href]").click()
    tab.at("outcome=left_out")
    assert tab.each("td.outcome") == ["left_out"] * left_out and len(tab.each(".dropped")) == left_out


@pytest.mark.slow
@pytest.mark.parametrize("place", ["", "&set=held-out"])
def test_a_failure_is_found_and_explained_with_its_task(tab_on, messy_run, place):
    tab = tab_on(messy_run)
    for error, trouble, counted in [
        ("verdict is unreadable", "reward", "It counts as "),
        ("agent crashed", "agent", "no more than 0"),
        ("fixture is missing", "cannot start", "in no mean and no loss"),
    ]:
        tab.open(f"episodes?text={error}{place}")
        assert set(tab.each(".excerpt mark")) == {error} and "12 f" in tab.text(".excerpt .note")
        tab.find(".excerpt").click()
        tab.at(r"episode\?")
        assert error in tab.text(".problem") and counted in tab.text(".problem")
        assert trouble in tab.each(".task .text") and "12 f g" in tab.text(".message")


@pytest.mark.slow
def test_searches_and_numbers_mean_what_a_reader_expects(tab_on, messy_run):
    troubles = Counter(each.task["trouble"] for each in read_episodes(messy_run / "store"))
    tab = tab_on(messy_run)
    with_twelve = troubles.total() - troubles["none"]
    for name, typed, count in [
        ("text", "12 f g", with_twelve),
        ("text", " 12 ", with_twelve),
        ("reward", "-1,500", troubles["costly"]),
    ]:
        tab.open("episodes")
        tab.find(f"[name={name}]").send_keys(typed + Keys.ENTER)
        tab.at(f"{name}=")
        assert tab.text("#count") == f"{count} episodes"
    assert troubles["none"] and set(tab.each("td.reward")) == {"-1,500"}


@pytest.mark.slow
def test_held_out_episodes_and_tasks_are_listed(tab, runs):
    rows = [json.loads(line) for line in (runs / "first/completions.jsonl").read_text().splitlines()]
    tab.open("curves")
    tab.press("h")
    tab.at("set=held-out")
    assert tab.text("#count") == f"{len(rows)} episodes"
    tab.find(".excerpt").click()
    tab.at(r"episode\?.*step-3/")
    assert "no tokens" in tab.text("main") and tab.each(".message.assistant")
    tab.press("t")
    tab.at(r"tasks\?.*set=held-out")
    assert tab.text("#count") == "4 tasks" and tab.each("th.cell") == ["Step 0", "3"]


@pytest.mark.slow
async def test_a_live_table_follows_or_says_why_not(tab_on, tmp_path):
    async def store_and_see(number):
        await put(Episodes(store), f"train-{number}/0", said())
        tab.until(lambda: len(tab.each("[data-row]")) == number)

    folder = new_run(tmp_path / "runs/live")
    new_run(tmp_path / "runs/other")
    tab = tab_on(tmp_path / "runs")
    tab.open("episodes?run=live")
    assert tab.text(".empty h1") == "No episodes yet"
    async with await LocalStore.open(folder / "store") as store:
        await store_and_see(1)
        tab.press("j")
        await store_and_see(2)
        assert tab.each(":focus") == ["train-1/0"]
        tab.point(*tab.middle("[data-row]"), click=True)
        tab.at(r"episode\?")
        tab.browser.back()
        await store_and_see(3)

        tab.each("tbody", "getSelection().selectAllChildren(e)")
        await put(Episodes(store), "train-4/0", said())
        tab.shows("#behind", "Paused while text is selected")
        tab.each("tbody", "getSelection().removeAllRanges()")
        await store_and_see(4)
    shutil.rmtree(folder)
    tab.shows("#behind", "there is no run named 'live'")
    tab.stop_viewer()
    tab.shows("#behind", "the viewer does not answer")
