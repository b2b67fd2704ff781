import html
import math
import re

import pytest
from markupsafe import Markup
from transformers import AutoTokenizer

from agentrl import render
from agentrl.render.curves import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, pen_of
from agentrl.render.tokens import TOKENS_AT_ONCE, token_texts
from agentrl.trajectory import Image, PlacedImage, Segment, Turn
from tests.conftest import SMOLLM2
from tests.viewer.kit import HOSTILE, said


def points(chart, shape="polyline"):
    return [tuple(map(float, pair.split(","))) for pair in re.search(f'<{shape} points="([^"]*)', chart)[1].split()]


def test_tokens_spell_the_text_even_where_they_split_a_character():
    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM2), "<|im_start|> a 🦜 鸚鵡\n  b"
    ids = tokenizer.encode(text)
    texts = list(token_texts(ids, tokenizer))
    assert len(texts) == len(ids) and "".join(texts) == text and "" in texts


def test_advantages_run_on_across_segments_and_a_picture_is_one_piece():
    trajectory = said()
    picture = PlacedImage(start=0, end=3, image=Image(digest="", inputs={}))
    trajectory.segments.append(Segment(ids=[9, 9, 9, 4], mask=[0, 0, 0, 1], logprobs=[0, 0, 0, math.nan]))
    trajectory.segments[1].images.append(picture)
    trajectory.turns.append(Turn(segment=1, start=3, end=4))
    page = render.episode_html(trajectory, advantages=[2, -0.4, -2])
    assert re.findall(r'<mark class="([^"]*)" title', page) == ["p5 up a5", "p0 down a1", "p0 down a5"]
    assert (
        "image, 3 tokens" in page
        and "id 9" not in page
        and re.findall(r'title="advantage">([^<]*)', page) == ["+0.8", "-2"]
    )


def test_what_a_notebook_gets_is_escaped_and_has_no_script():
    curves = render.curves_html({HOSTILE: [{"step": 1, HOSTILE: 1, f"seconds/{HOSTILE}": 1}], "b": []}, everything=True)
    page = render.standalone(HOSTILE, curves, render.episode_html(said(HOSTILE, HOSTILE)))
    assert "<script" not in page and "<img" not in page and html.unescape(page).count(HOSTILE) > 5


def test_text_that_calls_itself_markup_is_still_text():
    text = Markup(HOSTILE)
    call = {"function": {"name": text, "arguments": text}}
    message = {"role": text, "name": text, "content": text, "reasoning_content": text, "tool_calls": [call]}
    page = render.episode_html(said(messages=[message], error=text, counters={text: 1}), task={text: text})
    assert "<img" not in page and html.unescape(str(page)).count(HOSTILE) == 10


def test_a_long_episode_keeps_its_text_and_its_sampled_tokens_in_few_elements():
    trajectory, count = said(), TOKENS_AT_ONCE
    trajectory.segments.append(Segment(ids=[7] * count + [4], mask=[0] * count + [1], logprobs=[-1.0] * (count + 1)))
    trajectory.turns.append(Turn(segment=1, start=count, end=count + 1))
    page = render.episode_html(trajectory)
    assert page.count("<span") < 50 and "7 " * count in page and f"#{count}, id 4, logprob -1" in page


def test_a_point_lies_where_the_axes_say():
    chart = render.chart_html("t", {"a": [(0, 0), (5, 0.25), (7, None), (8, math.nan), (9, "text"), (10, 1)]})
    assert points(chart) == [(LEFT, BOTTOM), ((LEFT + RIGHT) / 2, BOTTOM - (BOTTOM - TOP) / 4), (RIGHT, TOP)]
    assert re.findall(r'"end">([^<]*)</text>', chart) == ["0", "0.2", "0.4", "0.6", "0.8", "1"]


@pytest.mark.parametrize("values", [[0], [1, 1], [-3, -3], [1e-9, 2e-9], [5e-324, 0], [1e299, -1e299], [1, 1 + 1e-15]])
def test_any_values_fit_the_chart(values):
    drawn = points(render.chart_html("t", {"a": list(enumerate(values))}))
    assert len(drawn) == len(values) and all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in drawn)


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    chart = render.chart_html("t", {"a": [(step, float(step == 777)) for step in range(1, 10_000)]})
    assert len(points(chart)) <= MAX_POINTS and min(y for _, y in points(chart, "polygon")) == TOP
    assert f"a, mean of steps 757 to 840: {1 / 84:.4g}" in chart and "a, step" not in chart


def test_no_two_lines_look_alike():
    assert len({pen_of(index).colour for index in range(100)}) == 100
