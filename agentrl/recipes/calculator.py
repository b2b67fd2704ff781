"""Teach stock SmolLM2-135M-Instruct to solve word problems with a calculator, from one worked example."""

import ast
import json
import operator
import random

from agentrl import AgentLoop, Recipe, Source, Task
from agentrl.rewards import exact_match

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}

PROBLEMS = [
    ("A farm has {a} hens and buys {b} more. How many hens does it have now?", operator.add),
    ("A shop had {a} pens and sold {b}. How many pens are left?", operator.sub),
    ("There are {a} boxes with {b} nails in each. How many nails are there?", operator.mul),
    ("A train goes {a} km and then another {b} km. How far does it go in total?", operator.add),
    ("A tank holds {a} litres and {b} litres leak out. How much water remains?", operator.sub),
    ("A school has {a} girls and {b} boys. How many pupils does it have?", operator.add),
    ("A book has {a} pages and {b} are read. How many pages are left?", operator.sub),
]


def calculator(expression: str) -> str:
    """Do arithmetic."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
                return OPERATORS[type(operation)](value(left), value(right))
        raise ValueError("use only numbers and + - * /")

    return f"{value(ast.parse(expression.strip(), mode='eval').body):.12g}"


CALL = {"name": "calculator", "arguments": json.dumps({"expression": "37 * 52"})}
WORKED_EXAMPLE = [
    {"role": "system", "content": "Use the calculator, then answer with the number only."},
    {"role": "user", "content": "A hall has 37 rows of 52 seats. How many seats are there?"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "example", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "example", "name": "calculator", "content": "1924"},
    {"role": "assistant", "content": "1924"},
]


def problems(count: int) -> list[Task]:
    """No two have the same pair of numbers, so the held-out ones are never trained on."""
    rng = random.Random(0)
    pairs: dict[tuple[int, int], None] = {}
    while len(pairs) < count:
        small, large = sorted(rng.sample(range(12, 1000), 2))
        pairs[large, small] = None
    tasks = []
    for number, (a, b) in enumerate(pairs):
        text, solve = PROBLEMS[number % len(PROBLEMS)]
        question = {"role": "user", "content": text.format(a=a, b=b)}
        tasks.append({"messages": [*WORKED_EXAMPLE, question], "answer": str(solve(a, b)), "needs": solve.__name__})
    return tasks


TASKS, HELD_OUT = problems(756), 56

recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    agent=AgentLoop(tools=[calculator], max_turns=2),
    reward=exact_match,
    # Every step sees every operation. Otherwise a few steps without one are enough to unlearn it.
    tasks=[
        Source([task for task in TASKS[HELD_OUT:] if task["needs"] == name], name=name, weight=weight)
        for name, weight in (("add", 3), ("sub", 3), ("mul", 2))
    ],
    eval_tasks=TASKS[:HELD_OUT],
    steps=18,
    groups_per_step=8,
    temperature=0.8,
    max_new_tokens=32,
    learning_rate=3e-5,
)
