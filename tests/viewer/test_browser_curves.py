"""The curves, in a browser."""

import json
import re
import shutil

import pytest
from selenium.webdriver import Keys

import agentrl
from agentrl.render.curves import LEFT, RIGHT
from tests.commands.toy import toy_recipe
from tests.viewer.kit import new_run
from tests.viewer.real_runs import DIP

REWARD = "figure:first-child"
READOUT = f"{REWARD} .readout"


def in_window(tab, x, y):
    """Where a place in the first chart is."""
    tab.middle(f"{REWARD} > svg")
    a, d, e, f = tab.each(f"{REWARD} > svg", "(m => [m.a, m.d, m.e, m.f])(e.getScreenCTM())")[0]
    return a * x + e, d * y + f


def test_runs_are_overlaid_and_each_curve_leads_to_its_own_episodes(tab, runs):
    tab.open("")
    wanted = ["Reward", "Held-out reward", "KL to the reference", "Entropy", "Tokens per episode"]
    assert {*wanted, "Seconds per stage: first", "Seconds per stage: second"} <= set(tab.each("figcaption span"))
    lines = tab.each(f"{REWARD} polyline", "[...e.points].map(p => [p.x, p.y])")
    assert list(map(len, lines)) == [3, 2]
    last = json.loads((runs / "first/metrics.jsonl").read_text().splitlines()[-1])
    assert float(tab.find("figure .legend b").text) == pytest.approx(last["reward"], rel=1e-3)

    step = next(step for step in (1, 2) if lines[0][step - 1] != lines[1][step - 1])
    tab.point(*in_window(tab, *lines[1][step - 1]), click=True)
    tab.at(rf"episodes\?run=second&step={step}")
    assert tab.each("td.step") == [str(step)] * 8


@pytest.mark.slow
def test_the_boxes_agree_with_the_charts_after_back(tab):
    tab.open("curves")
    tab.find("[name=show][value=first]").click()
    tab.at(r"curves\?show=second&show=third$")
    assert tab.each(f"{REWARD} polyline", "e.points.length") == [2]
    tab.press("a")
    tab.at("all=1")
    assert "grad_norm" in tab.each("figcaption span")
    tab.browser.back()
    tab.at("third$")
    tab.browser.back()
    tab.at("curves$")
    tab.until(lambda: tab.each("[type=checkbox]", "e.checked") == [True, True, True, False])
    assert tab.each(f"{REWARD} polyline", "e.points.length") == [3, 2]
    tab.each("figure:nth-child(2) > svg", "e.focus()")
    tab.press(Keys.ENTER)
    tab.at(r"episodes\?run=first&set=held-out&step=3")


@pytest.mark.slow
def test_any_step_of_a_long_run_is_reached_and_has_its_true_value(tab_on, long_run):
    tab = tab_on(long_run)
    tab.open("curves")
    assert "means of 3 steps" in tab.text(REWARD)
    dip = in_window(tab, LEFT + (RIGHT - LEFT) * DIP / 300, 100)
    tab.point(*dip)
    tab.shows(READOUT, "step 199 0.1")
    tab.point(*dip, click=True)
    tab.at(r"episodes\?step=199$")
    assert tab.each("td.reward") == ["0.1", "0.1"]

    tab.point(1, 1)
    tab.open("curves")
    tab.each(f"{REWARD} > svg", "e.focus()")
    tab.shows(READOUT, "step 300 0.9")
    tab.press(Keys.PAGE_UP * 33 + Keys.LEFT)
    for expected in ("step 200 0.9", "step 199 0.1", "step 198 0.9"):
        tab.shows(READOUT, expected)
        tab.press(Keys.LEFT)
    tab.press(Keys.ENTER)
    tab.at(r"episodes\?step=197$")

    tab.open("curves")
    tab.press("/")
    tab.press("195..205" + Keys.ENTER)
    tab.at(r"curves\?step=195..205")
    assert "means of" not in tab.text(REWARD)
    points = tab.each(f"{REWARD} polyline", "[...e.points].map(p => [p.x, p.y])")[0]
    tab.point(*in_window(tab, *points[4]), click=True, kind="touch")
    tab.shows(READOUT, "step 199 0.1")
    tab.point(*tab.middle(f"{READOUT} a"), click=True, kind="touch")
    tab.at(r"episodes\?step=199$")


@pytest.mark.slow
def test_a_runs_warnings_are_listed(tab_on, long_run):
    tab = tab_on(long_run)
    tab.open("curves")
    assert tab.each(".warning .note") == ["after step 300", "after step 30", "after step 3"]
    assert re.search("no signal for 30 steps.*Likely cause: most replies are cut", tab.text(".warning"))


@pytest.fixture(scope="module")
def variants(runs, tmp_path_factory):
    """Nine runs. Each of the first five differs from the first in one thing."""
    folder = tmp_path_factory.mktemp("variants")
    recipe = toy_recipe(str(runs / "toy"), steps=1, groups_per_step=1, group_size=2, eval_tasks=None)
    other_model = shutil.copytree(runs / "first/model", folder / "elsewhere/toy")
    changes = [
        {},
        {"max_lag": 1},
        {"dtype": "bfloat16"},
        {"reward": lambda trajectory, task: 1},
        {"model": other_model},
    ]
    for number, change in enumerate(changes, 1):
        agentrl.train(recipe, folder / f"run-{number}", **change)
    for number in range(6, 10):
        shutil.copytree(folder / "run-1", folder / f"run-{number}")
    return folder


@pytest.mark.slow
def test_runs_are_told_apart_by_all_that_differs_and_by_their_lines(tab_on, variants):
    tab = tab_on(variants)
    tab.open("curves")
    assert set(tab.each("[data-setting]", "e.dataset.setting")) == {"max_lag", "dtype", "reward", "model"}
    for odd, name in enumerate(["max_lag", "dtype", "reward", "model"], 1):
        values = tab.each(f"[data-setting={name}]")
        assert [at for at, value in enumerate(values) if value != values[0]] == [odd]
    colours = tab.each(f"{REWARD} polyline", "getComputedStyle(e).stroke")
    assert len(set(colours)) == 9 and tab.each(".runs .swatch path", "getComputedStyle(e).stroke") == colours


@pytest.mark.slow
def test_a_run_that_starts_is_damaged_or_is_made_again_stops_no_other(tab_on, runs, tmp_path):
    tab = tab_on(tmp_path)
    tab.open("")
    assert "No curves yet" in tab.text("main")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/.lock").touch()
    tab.shows("[role=alert]", "a has no run.json yet")
    shutil.copytree(runs / "second", tmp_path / "a", dirs_exist_ok=True)
    shutil.copytree(runs / "second", tmp_path / "b")
    (new_run(tmp_path / "c") / "run.json").write_text("{")
    tab.shows("[role=alert]", "c/run.json is damaged")
    for run, line in {"a": "{oops", "b": '{"step": 3, "reward": 0.5}'}.items():
        with (tmp_path / run / "metrics.jsonl").open("a") as file:
            print(line, file=file)
    tab.shows("[role=alert]", "a/metrics.jsonl is damaged at line 4")
    tab.until(lambda: tab.each(f"{REWARD} polyline", "e.points.length") == [2, 3])

    shutil.rmtree(tmp_path / "a")
    shutil.copytree(runs / "first", tmp_path / "a")
    tab.until(lambda: tab.each("[data-setting=kl_coef]") == ["0.05", "0.0", "not recorded"])
    tab.open("episodes?run=a")
    assert tab.text("#count") == "96 episodes"
