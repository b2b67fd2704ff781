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
KINDS = ("copy", "rename", "delete", "first", "create", "write", "sort", "join")

# They show the form of a call. None of them uses a command that the jobs need.
EXAMPLES = {
    "Make run.sh executable.": "chmod +x run.sh",
    "Save the last line of plan.txt in end.txt.": "tail -1 plan.txt > end.txt",
    "Link data.txt to latest.txt.": "ln data.txt latest.txt",
}


def worked_examples() -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": "Do each job with one Linux command."}]
    for number, (request, command) in enumerate(EXAMPLES.items()):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        call = {"id": f"example{number}", "type": "function", "function": function}
        messages += [
            {"role": "user", "content": request},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "name": "bash", "content": "[no output]"},
        ]
    return messages


def job(kind: str, names: list[str], rng: random.Random) -> Task:
    """A request, the files to start from, and a test of what should be there afterwards."""
    old, other, new = (f"{name}.txt" for name in names)
    word = names[1]
    lines = sorted(rng.sample(WORDS, 4))
    files = {old: "\n".join([*lines[1:], lines[0], ""]), other: f"{rng.choice(WORDS)}\n"}
    requests: dict[str, tuple[str, dict[str, str | None]]] = {
        "copy": (f"Copy {old} to {new}.", {new: files[old]}),
        "rename": (f"Rename {old} to {new}.", {old: None, new: files[old]}),
        "delete": (f"Delete {old}, but keep {other}.", {old: None}),
        "first": (f"Save the first line of {old} in {new}.", {new: lines[1]}),
        "create": (f"Create an empty file called {word}_{new}.", {f"{word}_{new}": ""}),
        "write": (f"Save the word {word} in {new}.", {new: word}),
        "sort": (f"Sort {old} and save it in {new}.", {new: "\n".join(lines)}),
        "join": (f"Concatenate {old} and {other} and save them in {new}.", {new: files[old] + files[other]}),
    }
    request, changes = requests[kind]
    expected = {path: text for path, text in (files | changes).items() if text is not None}
    messages = [*worked_examples(), {"role": "user", "content": request}]
    return {"messages": messages, "files": files, "test": check_of(expected), "kind": kind}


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
        task = job(kind, rng.sample(WORDS, 3), rng)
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
    steps=14,
    groups_per_step=8,
    temperature=0.8,
    max_new_tokens=32,
    learning_rate=3e-5,
)
