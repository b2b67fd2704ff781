import itertools
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest

from agentrl.errors import ConfigError, TaskError
from agentrl.tasks import Source, TaskSet


def rows(count):
    return [{"prompt": f"q{n}", "n": n} for n in range(count)]


def endless(padding=""):
    return ({"prompt": f"q{n}{padding}", "n": n} for n in itertools.count())


def order(tasks, positions):
    return [tasks.draw(position).task["n"] for position in positions]


def test_each_epoch_is_a_fresh_shuffle_of_every_task():
    tasks = TaskSet.load(rows(30))
    epochs = [order(tasks, range(start, start + 30)) for start in (0, 30, 60, 30 * 10**12)]
    assert all(sorted(epoch) == list(range(30)) != epoch for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4
    assert order(TaskSet.load(rows(30), seed=1), range(30)) != epochs[0]
    assert tasks.size == 30


@pytest.mark.parametrize("seed", range(5))
def test_a_mixture_keeps_its_weights_and_resumes_from_any_position(seed):
    generator = random.Random(seed)
    weights = [generator.choice([0.1, 0.5, 1, 3]) for _ in range(4)]

    def load():
        parts = [rows(7), rows(40), iter(rows(5)), endless()]
        sources = [Source(part, name=name, weight=w) for part, name, w in zip(parts, "abcd", weights, strict=True)]
        return TaskSet.load(sources, seed=seed)

    tasks, resumed = load(), load()
    draws, counts = [tasks.draw(position) for position in range(600)], Counter()
    for seen, draw in enumerate(draws, 1):
        counts[draw.source] += 1
        assert all(abs(counts[name] - seen * w / sum(weights)) < 2 for name, w in zip("abcd", weights, strict=True))
    for name, size in {"a": 7, "b": 40, "c": 5}.items():
        taken = [draw.task["n"] for draw in draws if draw.source == name]
        for start in range(0, len(taken) - size + 1, size):
            assert sorted(taken[start : start + size]) == list(range(size))
    assert [draw.task["n"] for draw in draws if draw.source == "d"] == list(range(counts["d"]))
    for position in generator.sample(range(600), 600):
        assert resumed.draw(position) == draws[position]
    assert tasks.size is None


def test_order_ids_and_fingerprint_are_the_same_in_every_process():
    program = (
        "import sys; from agentrl.tasks import TaskSet; import agentrl.rewards\n"
        "tasks = TaskSet.load([{'prompt': str(n), 'set': set('abcdef'), 'object': object(), 'keys': {(1, 2): 0}}"
        " for n in range(9)], seed=-3)\n"
        "print(tasks.fingerprint(), [tasks.draw(n).id for n in range(20)]); assert 'torch' not in sys.modules"
    )
    runs = [
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": s}) for s in "12"
    ]
    assert runs[0] == runs[1]


def test_ids_depend_on_the_row_alone():
    def ids(given):
        return {draw.task["n"]: draw.id for draw in TaskSet.load(given).once()}

    assert ids(rows(20)) == ids([dict(reversed(row.items())) for row in reversed(rows(20))])
    assert len(set(ids(rows(20)).values())) == 20


def test_the_fingerprint_sees_data_order_and_weights():
    specs = [rows(3), rows(4), rows(3)[::-1], endless(), endless("!")]
    specs += [[Source(rows(3)), Source(rows(4), weight=weight)] for weight in (1, 2)]
    assert len({TaskSet.load(spec).fingerprint() for spec in specs}) == len(specs)


@pytest.mark.parametrize("wrap", [list, iter])
def test_a_drawn_task_is_a_copy(wrap):
    tasks = TaskSet.load(wrap([{"prompt": "q", "state": {"items": []}}]))
    tasks.draw(0).task["state"]["items"].append(1)
    assert tasks.draw(0).task["state"] == {"items": []}


def test_a_generator_is_whole_when_a_recipe_is_loaded_again():
    generator = (row for row in rows(20))
    assert order(TaskSet.load(generator), range(15)) == list(range(15))
    assert [draw.task for draw in TaskSet.load(generator).once()] == rows(20)


def test_an_endless_generator_does_not_fill_memory():
    tasks = TaskSet.load(endless("x" * 20_000))
    tracemalloc.start()
    tasks.draw(3000)  # 60 MB of tasks
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6
    assert order(tasks, [0, 2999]) == [0, 2999]


def test_a_generator_that_raises_is_never_taken_to_have_ended():
    def broken():
        yield from rows(10)
        yield {"text": "no prompt"}
        raise KeyError("lost")

    tasks = TaskSet.load(broken())
    with pytest.raises(TaskError, match="row 11: no prompt"):
        tasks.draw(10)
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"row 12: KeyError\('lost'\)"):
            tasks.draw(11)
    assert order(tasks, [9]) == [9]


def test_sources_get_names_and_keep_their_agent_and_reward():
    sources = [Source(rows(1)), Source([{"level": 1}], agent="env", reward=len), Source(rows(1), name="tasks")]
    tasks = TaskSet.load(sources, needs_prompt=lambda source: source.agent is None)
    assert [draw.source for draw in tasks.once()] == ["tasks_2", "tasks_3", "tasks"]
    assert (tasks.sources[1].agent, tasks.sources[1].reward) == ("env", len)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([], "holds no tasks"),
        (iter([]), "holds no tasks"),
        (None, "not a NoneType"),
        ({"prompt": "q"}, "not a dict"),
        (["a.jsonl"], "cannot read the task file a.jsonl"),
        ([3], "row 1: a task must be a dict"),
        ([Source(rows(1)), {"prompt": "q"}], "mixes Sources"),
        ([Source(rows(1), name="a"), Source(rows(1), name="a")], "different names"),
        *[(Source(rows(1), weight=weight), "weight") for weight in (0, -1, float("nan"), float("inf"), "1")],
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises(ConfigError, match=message):
        TaskSet.load(spec)
