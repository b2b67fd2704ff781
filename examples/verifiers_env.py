"""Train on a verifiers env. It owns its loop and pins older libraries, so it runs apart and uses the server:

agentrl serve --model HuggingFaceTB/SmolLM2-135M-Instruct --train --port 8000 --out runs/verifiers
python examples/verifiers_env.py http://127.0.0.1:8000 [TASKSET]  # in an environment that has verifiers 0.4

TASKSET is an installed taskset with one agent. By default it is the small one in this file.
"""

import asyncio
import itertools
import sys
from pathlib import Path

import httpx
import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.runtimes import ProgramResult
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

__all__ = ["OneReply", "Sums"]  # how verifiers finds a module's harness and taskset
GROUPS, GROUP_SIZE = 4, 8  # the server's --groups-per-step and --group-size


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self) -> list[Sum]:
        pairs = itertools.product(range(1, 10), repeat=2)
        rows = [SumData(prompt=f"What is {a} + {b}? Give only the number.", answer=str(a + b)) for a, b in pairs]
        return [Sum(row, self.config.task) for row in rows]


class OneReply(vf.Harness[vf.HarnessConfig]):
    """Asks the model once. The harnesses that come with verifiers download their own Python environment first."""

    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, tool_interception_url=None):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(model=ctx.model, messages=[{"role": "user", "content": data.prompt}])
        return ProgramResult(exit_code=0, stdout="", stderr="")


async def episode(server: httpx.AsyncClient, env: vf.Env, task: vf.Task, group: str) -> float:
    """All that training adds: a session before verifiers runs the episode, and its reward after."""
    session = (await server.post("/sessions", json={"group": group})).raise_for_status().json()
    client = EvalClientConfig(base_url=session["base_url"], api_key_var="AGENTRL_API_KEY")
    played = await env.run_episode(task, ModelContext(model="policy", client=client))
    errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
    result = {"reward": played.traces[0].reward} if played.ok else {"error": errors[-1].message[-1000:]}
    (await server.post(f"/sessions/{session['id']}/finish", json=result)).raise_for_status()
    return result.get("reward", 0.0)


async def main(url: str, taskset: str = Path(__file__).stem) -> None:
    # verifiers' default runtime is a cloud service. Another taskset may run the model's code, so it gets a container.
    runtime = "subprocess" if taskset == Path(__file__).stem else "docker"
    env = load_environment(resolve_env_config({"taskset": {"id": taskset}, "agent": {"runtime": {"type": runtime}}}))
    tasks = enumerate(itertools.cycle(env.taskset))
    async with httpx.AsyncClient(base_url=url, timeout=60) as server:
        while (await server.get("/health")).json()["training"]:
            groups = list(itertools.islice(tasks, GROUPS))
            async with env.serving():  # for each step, since it keeps a client for every base URL until it ends
                episodes = [episode(server, env, task, str(group)) for group, task in groups for _ in range(GROUP_SIZE)]
                rewards = await asyncio.gather(*episodes)
            print(f"reward {sum(rewards) / len(rewards):.2f}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
