"""Teach stock SmolLM2-135M-Instruct to do small jobs on files with one shell command. Each task's test scores it."""

import json
import random
import shlex

from agentrl import AgentLoop, Recipe, Source, Task, Trajectory
from agentrl.messages import Message
from agentrl.tools import Workspace

WORDS = [
    *("apple", "bread", "cloud", "diary", "eagle", "field", "grape", "house", "index", "juice", "knife", "lemon"),
    *("music", "notes", "ocean", "paper", "queen", "river", "stone", "table", "uncle", "voice", "water", "zebra"),
]
REDIRECTING = ("first", "write", "sort", "join")
KINDS = ("copy", "rename", "delete", "create", *REDIRECTING)

# They show the form of a call. None of them uses a command that the jobs need.
EXAMPLES = {
    "Make run.sh executable.": "chmod +x run.sh",
    "Save the last line of plan.txt in end.txt.": "tail -1 plan.txt > end.txt",
    "Link data.txt to latest.txt.": "ln data.txt latest.txt",
}


def exchange(request: str, command: str) -> list[Message]:
    call = {"id": "example", "type": "function"}
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return [
        {"role": "user", "content": request},
        {"role": "assistant", "content": "", "tool_calls": [{**call, "function": function}]},
        {"role": "tool", "tool_call_id": "example", "name": "bash", "content": "[no output]"},
    ]


OPENING = [
    {"role": "system", "content": "Do each job with one Linux command."},
    *(message for example in EXAMPLES.items() for message in exchange(*example)),
]


def job(kind: str, rng: random.Random) -> Task:
    """A request, the files to start from, a solution, and a test of what should be there afterwards."""
    names = rng.sample(WORDS, 3)
    old, other, new = (f"{name}.txt" for name in names)
    word = names[1]
    lines = sorted(rng.sample(WORDS, 4))
    files = {old: "\n".join([*lines[1:], lines[0], ""]), other: f"{rng.choice(WORDS)}\n"}
    kinds: dict[str, tuple[str, str, dict[str, str | None]]] = {
        "copy": (f"Copy {old} to {new}.", f"cp {old} {new}", {new: files[old]}),
        "rename": (f"Rename {old} to {new}.", f"mv {old} {new}", {old: None, new: files[old]}),
        "delete": (f"Delete {old}, but keep {other}.", f"rm {old}", {old: None}),
        "create": (f"Create an empty file called {word}_{new}.", f"touch {word}_{new}", {f"{word}_{new}": ""}),
        "first": (f"Save the first line of {old} in {new}.", f"head -1 {old} > {new}", {new: lines[1]}),
        "write": (f"Save the word {word} in {new}.", f"echo {word} > {new}", {new: word}),
        "sort": (f"Sort {old} and save it in {new}.", f"sort {old} > {new}", {new: "\n".join(lines)}),
        "join": (f"Join {old} and {other} into {new}.", f"cat {old} {other} > {new}", {new: files[old] + files[other]}),
    }
    request, solution, changes = kinds[kind]
    expected = {path: text for path, text in (files | changes).items() if text is not None}
    messages = [*OPENING, {"role": "user", "content": request}]
    return {"messages": messages, "files": files, "solution": solution, "test": check_of(expected)}


def demonstration(task: Task) -> Task:
    return {"messages": [*OPENING, *exchange(task["messages"][-1]["content"], task["solution"])[:2]]}


def check_of(expected: dict[str, str]) -> str:
    """A command that succeeds if the folder has exactly these files."""
    listing = "\n".join(sorted(expected))
    contents = [f'test "$(< {path})" = {shlex.quote(text.strip())}' for path, text in expected.items()]
    return " && ".join([f'test "$(ls -A)" = {shlex.quote(listing)}', *contents])


def jobs(kind: str, count: int) -> list[Task]:
    """No two have the same request, so the held-out ones are never trained on."""
    rng = random.Random(kind)
    tasks: dict[str, Task] = {}
    while len(tasks) < count:
        task = job(kind, rng)
        tasks[task["messages"][-1]["content"]] = task
    return list(tasks.values())


workspace = Workspace(timeout=5)


async def passes_its_test(trajectory: Trajectory, task: Task) -> float:
    result = await workspace.of(trajectory).arun(task["test"])
    return float(result.exit_code == 0)


JOBS = {kind: jobs(kind, 106) for kind in KINDS}
HELD_OUT = 6

recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=AgentLoop(tools=[workspace], max_turns=1),
    reward=passes_its_test,
    # Every step sees every kind of job. Otherwise a few steps without one are enough to unlearn it.
    tasks=[Source(tasks[HELD_OUT:], name=kind) for kind, tasks in JOBS.items()],
    eval_tasks=[task for tasks in JOBS.values() for task in tasks[:HELD_OUT]],
    # The stock model hardly ever tries `>`, so rewards alone teach only the other four kinds. It imitates two solved
    # training tasks of each kind that needs it.
    data=[demonstration(task) for kind in REDIRECTING for task in JOBS[kind][-2:]],
    data_per_step=4,
    steps=10,
    groups_per_step=8,
    temperature=0.8,
    max_new_tokens=32,
    learning_rate=3e-5,
)
