"""The notebooks in examples/, run by a real kernel."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import agentrl

NOTEBOOKS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "examples").glob("*.ipynb"))}
SMALLER = {"steps=24": "steps=2", "group_size=8": "group_size=2", "max_new_tokens=32": "max_new_tokens=4"}


class Watcher(NotebookClient):
    """Keeps each state of an output that is redrawn, where a notebook keeps the last."""

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data":
            cell.outputs.append(nbformat.v4.new_output("display_data", message["content"]["data"]))
        return super().process_message(message, cell, index)


def execute(names, folder, changes):
    """The outputs of each notebook. They share a kernel, whose start is most of the cost, but no variables."""
    cells = {name: nbformat.read(NOTEBOOKS[name], 4).cells for name in names}
    whole = nbformat.v4.new_notebook()
    for own in cells.values():
        for cell in own:
            cell.id = f"cell-{len(whole.cells)}"
            for old, new in changes.items():
                cell.source = cell.source.replace(old, new)
            whole.cells.append(cell)
        whole.cells.append(nbformat.v4.new_code_cell("%reset -f"))
    Watcher(whole, timeout=None, resources={"metadata": {"path": folder}}).execute()
    return {name: [output for cell in own for output in cell.get("outputs", ())] for name, own in cells.items()}


def pages(outputs, kind):
    return [each.data["text/html"] for each in outputs if each.output_type == kind and "text/html" in each.data]


def test_they_are_valid_and_hold_no_outputs():
    assert len(NOTEBOOKS) == 3
    for path in NOTEBOOKS.values():
        nbformat.validate(notebook := json.loads(path.read_text()))
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook["cells"])


def test_they_run_on_a_tiny_model_and_show_masks_progress_and_curves(tiny_model, tmp_path):
    outputs = execute(NOTEBOOKS, tmp_path, SMALLER | {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model})
    [episode] = pages(outputs["first_agent"], "execute_result")
    assert "Where does the finance team work?" in episode and "&lt;|im_start|&gt;" in episode
    for name in ("custom_env", "existing_agent"):
        live = pages(outputs[name], "display_data")[0]
        assert '<progress max="2" value="2">' in live and "<svg" in live
        run, table = pages(outputs[name], "execute_result")[:2]
        assert "Seconds per stage" in run and "<table" in table
    printed = "".join(each.get("text", "") for own in outputs.values() for each in own)
    assert not re.findall(r"warning:(?! no signal).*|Traceback|step \d", printed)


@pytest.mark.slow
def test_the_first_agent_calls_its_tool(tmp_path):
    [episode] = pages(execute(["first_agent"], tmp_path, {})["first_agent"], "execute_result")
    assert "tool calls" in episode


@pytest.mark.slow
@pytest.mark.parametrize(("name", "folder"), [("custom_env", "lights"), ("existing_agent", "served")])
def test_the_training_notebooks_learn_as_they_are_written(name, folder, tmp_path):
    drawn = pages(execute([name], tmp_path, {})[name], "display_data")
    assert len(set(re.findall(r"step (\d+)/24", "".join(drawn)))) > 12
    rewards = agentrl.dataframe(tmp_path / "runs" / folder, "metrics")["reward"].dropna()
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.2
