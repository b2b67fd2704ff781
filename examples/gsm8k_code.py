"""GSM8K with sandboxed Python: agentrl train examples/gsm8k_code.py --out runs/gsm8k

Needs bubblewrap and the `hub` extra. For a local copy of the data, add --tasks train.jsonl.
"""

import re

from agentrl import AgentLoop, Recipe
from agentrl.tools import PythonSandbox


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def correct(trajectory, task):
    """The data set's worked answers end in `#### 72`."""
    return float(last_number(trajectory.final_answer or "") == float(task["answer"].split("####")[-1].replace(",", "")))


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=AgentLoop(tools=[PythonSandbox()], max_turns=4, system="Work it out in Python, then end with the number."),
    reward=correct,
    tasks="openai/gsm8k:main:train",
)
