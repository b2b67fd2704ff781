"""Tools from JSON schemas, a task's own tools, and an env whose tools change."""

from functools import partial

import cloudpickle
import pytest

import agentrl
from agentrl import AgentLoop, Step, TaskError, ToolContext, tool
from agentrl.errors import ConfigError
from tests.envs.kit import contents, play, scripted, tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}


def schema(name="weather", parameters=PARAMETERS, **more):
    return {"type": "function", "function": {"name": name, "description": "Look.", "parameters": parameters, **more}}


def echo(**arguments):
    return arguments


@pytest.mark.parametrize("given", [schema(), schema()["function"], {"type": "function"} | schema()["function"]])
async def test_the_model_sees_the_schema_and_the_function_gets_keywords(episode, given):
    made = cloudpickle.loads(cloudpickle.dumps(tool(schema=given)(lambda city, unit="C": f"3 {unit} in {city}")))
    assert made.schema == tool(made, timeout=1).schema == schema()
    assert await episode(made).call("weather", city="Oslo") == "3 C in Oslo"
    assert tool(made, name="other").schema == schema("other")


async def test_the_model_sets_only_what_the_schema_lists(episode):
    def weather(city, context: ToolContext, key, unit="C", admin=False):
        return [city, context.seed, key, admin]

    box = episode(tool(partial(weather, key="k"), schema=schema()), seed=4)
    assert await box.call("weather", city="Oslo") == '["Oslo",4,"k",false]'
    assert await box.call("weather") == "Error: invalid arguments. city: Field required"
    for extra in ("admin", "key", "context"):
        assert f"{extra}: Extra inputs" in await box.call("weather", city="Oslo", **{extra: 1})


@pytest.mark.parametrize(
    "parameters",
    [{"type": "object"}, PARAMETERS | {"additionalProperties": {}}, PARAMETERS | {"anyOf": [{"required": ["day"]}]}],
)
async def test_an_open_schema_takes_other_names_but_never_a_fixed_one(episode, parameters):
    box = episode(tool(partial(echo, key="k"), schema=schema(parameters=parameters)))
    assert await box.call("weather", city="Oslo", day=1) == '{"key":"k","city":"Oslo","day":1}'
    assert "key: Extra inputs" in await box.call("weather", city="Oslo", key="mine")


async def test_values_are_checked_only_if_the_schema_is_strict(episode):
    loose = {"type": "dict", "properties": {"city": {"type": "float"}}}  # as BFCL writes them
    box = episode(tool(echo, schema=schema("loose", loose)), tool(echo, schema=schema("strict", strict=True)))
    assert await box.call("loose", city="x") == '{"city":"x"}'
    assert await box.call("strict", city="x", unit="F") == '{"city":"x","unit":"F"}'
    faults = "city: 1 is not of type 'string'; unit: 'K' is not one of ['C', 'F']"
    assert await box.call("strict", city=1, unit="K") == f"Error: invalid arguments. {faults}"
    with pytest.raises(ConfigError, match="needs a valid JSON schema"):
        tool(echo, schema=schema("loose", loose, strict=True))


async def test_a_reference_is_never_fetched(episode, tmp_path):
    (tmp_path / "city.json").write_text('{"type": "string"}')
    parameters = {"properties": {"city": {"$ref": (tmp_path / "city.json").as_uri()}}}
    box = episode(tool(echo, schema=schema(parameters=parameters, strict=True)))
    assert "Unresolvable" in await box.call("weather", city="Oslo")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("weather", "schema must be"),
        (PARAMETERS, "schema must be"),
        ({"name": "weather", "input_schema": PARAMETERS}, "schema must be"),
        (schema(parameters={"default": object()}), "must be JSON"),
        (schema(parameters=["city"]), "not a JSON schema"),
        (schema(parameters={"required": "city"}), "not a JSON schema"),
        (schema(parameters={"required": ["town"]}), "requires 'town'"),
        (schema("two words"), "cannot be a tool's name"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        tool(lambda city, unit: 0, schema=given)


def from_column(task):
    return [tool(echo, schema=each) for each in task["tools"]]


async def test_each_task_has_its_own_tools():
    agent = AgentLoop(task_tools=from_column)
    calls = 'CALL first {"city": "Oslo"}', "Done."
    _, trajectory = await play(agent, *calls, task={"prompt": "Go.", "tools": [schema("first")]})
    assert contents(trajectory)[-2] == '{"city":"Oslo"}'
    _, trajectory = await play(agent, *calls, task={"prompt": "Go.", "tools": [schema("second")]})
    assert contents(trajectory)[-2] == "Error: unknown tool 'first'. The tools are: second"
    with pytest.raises(TaskError, match="two tools are named 'first'"):
        await play(agent, task={"prompt": "Go.", "tools": [schema("first")] * 2})


def test_a_task_whose_tools_are_broken_is_skipped_and_the_others_run(tiny_model):
    tasks = [{"prompt": "Go.", "tools": [given]} for given in (schema(), schema("two words"), schema("other"))]
    recipe = agentrl.Recipe(
        model=tiny_model, tasks=tasks, agent=AgentLoop(task_tools=from_column), reward=lambda t, _: 1
    )
    metrics = agentrl.evaluate(recipe, max_new_tokens=1)
    assert (metrics["episodes"], metrics["skipped_tasks"]) == (2, 1)


class Vault:
    """A step brings the tool `unlock`, and calling that swaps it for `take`."""

    def reset(self, task):
        self.tools = []
        return "Go."

    def unlock(self) -> str:
        """Open it."""
        self.tools = [tool(lambda: "gold", schema={"name": "take"})]
        return "open"

    def step(self, message):
        if self.tools:
            return Step(reward=1, done=True)
        self.tools.append(self.unlock)
        return Step("Try now.")


async def test_an_envs_tools_are_read_before_each_reply():
    session = scripted("Hello.", "CALL unlock {}", "CALL unlock {}", "CALL take {}", "Done.")
    assert await AgentLoop(env=Vault)(session, {}) == 1
    results = [message["content"] for message in session.trajectory().messages if message["role"] == "tool"]
    assert results == ["open", "Error: unknown tool 'unlock'. The tools are: take", "gold"]
    prompts = [tokenizer().decode(request.prompt) for request in session.engine.requests]
    assert ["Open it." in prompt for prompt in prompts] == [False, True, False, False, False]
    assert [turn.segment for turn in session.trajectory().turns] == [0, 1, 2, 2, 2]


async def test_an_env_can_judge_an_episode_that_runs_out_of_turns():
    class Judged(Vault):
        def out_of_turns(self):
            return 0.5

    reward, trajectory = await play(AgentLoop(env=Judged, max_turns=2), "Hello.", "CALL unlock {}")
    assert (reward, trajectory.turns[-1].reward, trajectory.stop_reason) == (0.5, 0.5, "max_turns")
    assert "unplayed_turns" not in trajectory.counters
