"""Harbor task folders, made by the tests."""

TEST = """#!/bin/bash
if [ "$(bash answer.sh)" = hidden-42 ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
"""
SOLVE = "echo 'echo hidden-42' > answer.sh"


def make_task(folder, **changes):
    """`changes` replace files, with `__` for `/` and `_` for the last dot. None leaves one out."""
    files = {
        "instruction_md": "<!-- harbor-canary GUID 1 -->\n# another canary\n\nMake answer.sh print the answer.\n",
        "task_toml": 'version = "1.0"\n[verifier]\ntimeout_sec = 30\n',
        "environment__answer_sh": "echo wrong\n",
        "tests__test_sh": TEST,
        "solution__solve_sh": SOLVE,
    }
    for name, text in (files | changes).items():
        if text is not None:
            path = folder / name.replace("__", "/").replace("_", ".")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
