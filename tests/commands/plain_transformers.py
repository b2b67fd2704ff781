"""Run an exported model as its deployer would. As a script, it reads a job as JSON and prints each episode."""

import json
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer


def calculator(expression: str) -> str:
    left, sign, right = expression.split()
    return str({"+": int.__add__, "-": int.__sub__, "*": int.__mul__}[sign](int(left), int(right)))


def episode(model, tokenizer, messages, tools):
    prompts = []
    for _ in range(2):
        inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0]
        prompts.append(prompt.tolist())
        output = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0]
        try:
            reply = tokenizer.parse_response(output[len(prompt) :], prefix=prompt, tools=tools)
            results = [calculator(**call["function"]["arguments"]) for call in reply.get("tool_calls", [])]
        except (ValueError, TypeError, KeyError):
            break
        messages = [*messages, reply, *({"role": "tool", "content": result} for result in results)]
        if not results:
            break
    return {"messages": messages, "prompts": prompts}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    loaded = AutoModelForCausalLM.from_pretrained(job["model"]), AutoTokenizer.from_pretrained(job["model"])
    episodes = [episode(*loaded, messages, job["tools"]) for messages in job["conversations"]]
    assert "agentrl" not in sys.modules
    print(json.dumps(episodes))
