"""The `staff` workload's checkpoint: the base model, briefly taught to call tools in Qwen2.5's format.

TRL needs a template that knows tools, and a model that never calls one would make every episode a single turn.
"""

from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoTokenizer

from agentrl.models.hardware import pick_device
from agentrl.models.policy import Policy
from agentrl.models.tree_logprobs import logprobs_by_tree
from agentrl.trajectory import Segment
from benchmarks.workloads import MODEL, TOOLS, lookup, staff_tasks

STEPS, EPISODES_PER_STEP = 24, 6


def solved(task: dict) -> list[dict]:
    conversation = [{"role": "user", "content": task["prompt"]}]
    for name in task["path"]:
        function = {"name": "lookup", "arguments": {"name": name}}
        conversation += [
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "name": "lookup", "content": lookup(name)},
        ]
    return [*conversation, {"role": "assistant", "content": task["answer"]}]


def staff_model(base: str = MODEL) -> Path:
    """The checkpoint's folder, made on first use."""
    folder = Path("runs/staff-model" + ("" if base == MODEL else f"-{Path(base).name}"))
    if (folder / "tokenizer.json").exists():
        return folder
    templates = files("trl") / "chat_templates"
    marked = (templates / "qwen2_5_training.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained(base)
    policy = Policy.load(base, pick_device())
    model = policy.model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tasks = iter(staff_tasks(STEPS * EPISODES_PER_STEP, seed=1))
    for step in range(STEPS):
        conversations = [solved(next(tasks)) for _ in range(EPISODES_PER_STEP)]
        batch = tokenizer.apply_chat_template(
            conversations, TOOLS, chat_template=marked, return_assistant_tokens_mask=True
        )
        trained_tokens, total = sum(map(sum, batch["assistant_masks"])), 0.0
        rows = zip(batch["input_ids"], batch["assistant_masks"], strict=True)
        # As a tree, which computes the tools' descriptions once for all.
        for tree in logprobs_by_tree(policy, [Segment(ids=ids, mask=mask).fill() for ids, mask in rows], 2048):
            loss = -tree.logprobs.sum() / trained_tokens
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"staff model: step {step + 1}/{STEPS}, loss {total:.3f}", flush=True)
    tokenizer.chat_template = (templates / "qwen2_5.jinja").read_text()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
