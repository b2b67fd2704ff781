"""BFCL's multi-turn tasks, whose tools keep state and come as JSON schemas. Some arrive only in mid-episode.

pip install --no-deps bfcl-eval==2026.3.23
agentrl eval examples/bfcl.py
"""

import ast
import copy
import functools
import importlib
import inspect
import json
from importlib.resources import files

from bfcl_eval.constants import executable_backend_config as backends
from bfcl_eval.constants.default_prompts import DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC as MORE_TOOLS
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import response_checker, state_checker

from agentrl import AgentLoop, Recipe, Source, Step, tool

JSON_TYPES = {"dict": "object", "float": "number"}


@functools.cache
def rows(name):
    return [json.loads(line) for line in (files("bfcl_eval") / "data" / name).read_text("utf-8").splitlines()]


def entry_of(task):
    """A task's questions and starting state, and the right calls for each question."""
    name = f"BFCL_v4_multi_turn_{task['category']}.json"
    return rows(name)[task["number"]], rows(f"possible_answer/{name}")[task["number"]]["ground_truth"]


def with_json_types(schema):
    if not isinstance(schema, dict):
        return schema
    converted = {key: with_json_types(value) for key, value in schema.items()}
    if isinstance(kind := schema.get("type"), str):
        converted["type"] = JSON_TYPES.get(kind, kind)
    return converted


class World:
    """BFCL's simulated services. Its own runner would `eval` the model's text, so we call the methods ourselves."""

    def __init__(self, entry):
        self.services = {}
        self.methods = {}
        self.schemas = []
        self.results = []
        for name in entry["involved_classes"]:
            service = getattr(importlib.import_module(backends.CLASS_FILE_PATH_MAPPING[name]), name)()
            if name not in backends.STATELESS_CLASSES:
                state = copy.deepcopy(entry["initial_config"].get(name, {}))
                service._load_scenario(state, long_context="long_context" in entry["id"])
            self.services[name] = service
            for doc in rows(f"multi_turn_func_doc/{backends.MULTI_TURN_FUNC_DOC_FILE_MAPPING[name]}"):
                self.methods[doc["name"]] = getattr(service, doc["name"])
                described = {"name": doc["name"], "description": doc["description"]}
                self.schemas.append(described | {"parameters": with_json_types(doc["parameters"])})

    def call(self, method, /, **arguments):
        try:
            result = self.methods[method](**arguments)
            text = json.dumps(result, default=str) if isinstance(result, dict) else str(result)
        except Exception as error:
            text = f"Error during execution: {error}"
        self.results.append(text)
        return text

    def parse(self, code):
        """The name and keywords of one of the ground truth's calls, such as `sort('report.pdf')`."""
        call = ast.parse(code, mode="eval").body
        names = inspect.signature(self.methods[call.func.id]).parameters
        given = dict(zip(names, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
        return call.func.id, {name: ast.literal_eval(value) for name, value in given.items()}


class Bfcl:
    """Asks one question after another. The reward is 1 if BFCL's checks pass after each, as in its own scoring."""

    def reset(self, task):
        self.entry, self.truth = entry_of(task)
        self.world = World(self.entry)
        self.expected = World(self.entry)
        self.turn = 0
        return self.ask()

    def ask(self):
        withheld = self.withheld()
        offered = [schema for schema in self.world.schemas if schema["name"] not in withheld]
        self.tools = [
            tool(functools.partial(self.world.call, schema["name"]), schema=schema, max_output=100_000)
            for schema in offered
        ]
        self.calls_before = len(self.world.results)
        return self.entry["question"][self.turn] or MORE_TOOLS

    def withheld(self):
        """The tools that are still to come. Task 49 withholds one that an earlier answer needs, so that one stays."""
        names = set()
        for turn, missing in self.entry.get("missed_function", {}).items():
            if int(turn) > self.turn:
                needed = {self.expected.parse(code)[0] for calls in self.truth[: int(turn)] for code in calls}
                names |= set(missing) - needed
        return names

    def step(self, message):
        if not self.turn_is_right():
            return Step(reward=0, done=True)
        self.turn += 1
        if self.turn == len(self.truth):
            return Step(reward=1, done=True)
        return Step(self.ask(), reward=0)

    def turn_is_right(self):
        calls = map(self.expected.parse, self.truth[self.turn])
        wanted = [self.expected.call(name, **arguments) for name, arguments in calls]
        if not wanted:
            return True
        return (
            len(self.world.results) > self.calls_before
            and state_checker(self.world.services, self.expected.services)["valid"]
            and response_checker(self.world.results, wanted, self.turn)["valid"]
        )


def sources(numbers):
    """The categories are variants of the same 200 tasks, so they are split by number."""
    return [
        Source([{"category": category, "number": number} for number in numbers], name=category)
        for category in ("base", "miss_func")
    ]


recipe = Recipe(
    model="Qwen/Qwen3-4B-Instruct-2507",
    agent=AgentLoop(env=Bfcl, max_turns=60),
    tasks=sources([number for number in range(200) if number % 5]),
    eval_tasks=sources(range(0, 200, 5)),
    max_new_tokens=1024,
    max_tokens=32_768,
)
