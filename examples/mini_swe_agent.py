"""Train mini-swe-agent, unchanged, on Harbor tasks. Its command runs inside each episode's workspace.

python -m venv ~/mini && ~/mini/bin/pip install mini-swe-agent
MINI_VENV=~/mini agentrl train examples/mini_swe_agent.py --model YOUR_MODEL --out runs/mini
"""

import os
import shlex
from pathlib import Path

from agentrl import Recipe
from agentrl.envs import HarborEnv

VENV = Path(os.environ.get("MINI_VENV", "~/mini")).expanduser().absolute()
VARIABLES = {
    "OPENAI_API_KEY": "none",
    "MSWEA_CONFIGURED": "true",  # or it asks questions on its first start
    "MSWEA_COST_TRACKING": "ignore_errors",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def folders_of(venv: Path) -> list[Path]:
    """A virtual environment, and the Python that it was made from, unless that is the system's."""
    python = (venv / "bin/python").resolve().parents[1]
    return [venv] if python == Path("/usr") else [venv, python]


async def agent(session, task):
    options = ["--model=openai/policy", "--yolo", "--exit-immediately", "-c", "mini.yaml", "-c", "agent.step_limit=20"]
    command = shlex.join([f"{VENV}/bin/mini", *options, f"--task={task['prompt']}"])
    async with HarborEnv(read_only=folders_of(VENV)) as env:
        await env.reset(task)
        result = await env.workspace.arun(command, base_url=session.base_url, env=VARIABLES, timeout=1500)
        if result.exit_code:
            raise RuntimeError(f"mini ended with exit code {result.exit_code}: {result.output[-800:]}")
        return await env.score()


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=agent,
    tasks=HarborEnv.tasks(Path(__file__).parent / "harbor_tasks"),
    max_new_tokens=512,
)
