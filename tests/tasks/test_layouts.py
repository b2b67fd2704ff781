import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from agentrl.errors import ConfigError, TaskError
from agentrl.messages import opening_messages
from agentrl.rewards import reference_answer
from agentrl.tasks import Source, TaskSet

RED, BLUE = Image.new("RGB", (3, 2), "red"), Image.new("RGB", (2, 2), "blue")
QUESTION = [{"role": "user", "content": "q"}]
TEXT = {"type": "text", "text": "q"}


def first(spec, **options):
    return next(TaskSet.load(spec, **options).once()).task


def png(picture):
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "q"},
        {"PROMPT": "q", "question": "other"},
        {"problem": "q", "prompt": None},
        {"prompt": QUESTION},
        {"prompt": np.array(QUESTION)},
        {"prompt": json.dumps(QUESTION)},
        {"Messages": json.dumps(QUESTION)},
        {"prompt": "q", "messages": [*QUESTION, {"role": "assistant", "content": "the answer"}]},
    ],
)
def test_the_prompt_is_found_by_its_usual_names(row):
    assert opening_messages(first([row])) == QUESTION


def test_a_named_prompt_column_wins_and_nothing_is_lost():
    row = {"Text": "q", "prompt": "other", "messages": "hello"}
    task = first(Source([row], prompt_column="text"))
    assert task == {"Text": "q", "prompt": "q", "original_prompt": "other", "original_messages": "hello"}
    with pytest.raises(ConfigError, match="no column `txt`"):
        first(Source([row], prompt_column="txt"), needs_prompt=False)


def test_an_envs_columns_are_left_alone():
    for row in ({"seed": 1}, {"problem": {"size": 3}}, {"prompt": "q", "image": "python:3.11"}):
        assert first([row], needs_prompt=False) == row


def test_verl_layout(tmp_path):
    row = {
        "data_source": "geometry",
        "prompt": [{"role": "user", "content": "<image>and<image>q"}],
        "images": [{"bytes": png(RED), "path": None}, {"bytes": png(BLUE), "path": "gone.png"}],
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "extra_info": {"index": 0},
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train.parquet")
    task = first(tmp_path / "train.parquet")
    red, between, blue, end = task["messages"][0]["content"]
    assert (red["image"].tobytes(), blue["image"].tobytes()) == (RED.tobytes(), BLUE.tobytes())
    assert (red["type"], between["text"], end) == ("image", "and", TEXT)
    assert (reference_answer(task), task["data_source"], task["extra_info"]) == ("007", "geometry", {"index": 0})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "image": RED},
        {"prompt": QUESTION, "images": [RED]},
        {"prompt": user({"type": "image", "text": None}, {**TEXT, "image": None}), "image": RED},
        {"messages": user({"type": "image", "image": RED}, TEXT)},
    ],
)
def test_trl_layouts(row):
    assert opening_messages(first([row])) == user({"type": "image", "image": RED}, TEXT)


def test_image_paths_start_at_the_task_files_folder(tmp_path):
    RED.save(tmp_path / "red.png")
    url = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    row = {"messages": user({"type": "image"}, {"type": "image_url", "image_url": {"url": "red.png"}}, url)}
    (tmp_path / "t.jsonl").write_text(json.dumps({**row, "images": ["red.png"]}))
    part = {"type": "image", "image": str(tmp_path / "red.png")}
    assert first(tmp_path / "t.jsonl")["messages"] == user(part, part, url)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "images": [RED]}, "places for 2 images, but the row has 1"),
        ({"prompt": user({"type": "image"})}, "places for 1 images, but the row has 0"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, "text or images"),
        ({"prompt": [{"role": "user"}]}, "`content`"),
        ({"prompt": str(QUESTION)}, "as JSON"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "a"}]}, "shown the answer"),
    ],
)
def test_bad_rows_are_refused(row, message):
    with pytest.raises(ConfigError, match=f"row 1: .*{message}"):
        first([row])


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


def test_dataset_objects(datasets):
    rows = [{"prompt": f"q{n}", "info": {"ab"[n % 2]: n}} for n in range(1500)]
    dataset = datasets.Dataset.from_list(rows)
    for spec in (dataset, dataset.to_iterable_dataset(), Source(datasets.DatasetDict(test=dataset), split="test")):
        assert [draw.task for draw in TaskSet.load(spec).once()] == rows
    same = datasets.Dataset.from_list(rows)
    changed = datasets.Dataset.from_list([*rows[:-1], {"prompt": "other"}])
    assert (
        TaskSet.load(dataset).fingerprint() == TaskSet.load(same).fingerprint() != TaskSet.load(changed).fingerprint()
    )
    with pytest.raises(ConfigError, match="row 1501: no prompt"):
        TaskSet.load(datasets.Dataset.from_list([*rows, {"prompt": None}]))
    picture = first(datasets.Dataset.from_list([{"prompt": QUESTION, "image": RED}]))["messages"][0]["content"][0]
    assert picture["image"].tobytes() == RED.tobytes()


def test_a_data_set_repository_by_name_config_and_split(datasets, tmp_path):
    folder = tmp_path / "sums"
    folder.mkdir()
    card = "---\nconfigs:\n"
    for config in ("easy", "hard"):
        card += f"- config_name: {config}\n  default: {config == 'easy'}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {config}-{split}.jsonl\n"
            (folder / f"{config}-{split}.jsonl").write_text(json.dumps({"question": f"{config} {split}"}))
    (folder / "README.md").write_text(card + "---\n")
    assert first(f"{folder}:hard")["prompt"] == "hard train"
    assert first(f"{folder}::test[:1]")["prompt"] == "easy test"
    tasks = TaskSet.load(Source(str(folder), config="hard", split="test"))
    assert (tasks.draw(0).task["prompt"], tasks.draw(0).source) == ("hard test", "sums")
    with pytest.raises(ConfigError, match=r"cannot load.*medium"):
        TaskSet.load(f"{folder}:medium")


def test_verl_layout_in_a_csv(tmp_path):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "reward_model"], [json.dumps(QUESTION), '{"ground_truth": 1e3}']])
    task = first(tmp_path / "t.csv")
    assert (task["messages"], reference_answer(task)) == (QUESTION, "1e3")


@pytest.mark.parametrize("form", ["parquet", "list", "dataset", "dataset of paths"])
def test_an_image_that_is_cut_short_or_missing_fails_only_its_task(form, datasets, tmp_path):
    rows = [{"prompt": "q", "image": {"bytes": data, "path": None}} for data in (png(RED)[:45], png(RED))]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), spec := tmp_path / "t.parquet")
    elif form == "list":
        spec = [row | {"image": Image.open(io.BytesIO(row["image"]["bytes"]))} for row in rows]
    else:
        if form == "dataset of paths":
            rows[0]["image"] = {"bytes": None, "path": str(tmp_path / "missing.png")}
        spec = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    tasks = TaskSet.load(spec)
    assert tasks.fingerprint()
    bad, good = tasks.readers()
    with pytest.raises(TaskError, match="row 1: an image cannot be read"):
        bad()
    assert good().task["image"].tobytes() == RED.tobytes()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_oversized_image_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5)
    with pytest.raises(TaskError, match="at most 5 pixels"):
        first([{"prompt": "q", "image": png(RED)[:45]}])


def test_rows_to_imitate():
    whole = [*QUESTION, {"role": "assistant", "content": "a"}]
    for row in ({"prompt": "q", "completion": "a"}, {"prompt": QUESTION, "completion": whole[1:]}):
        task = first([row], answered=True)
        assert (task["messages"], task["first_trained"]) == (whole, 1)
    assert first([{"messages": whole, "completion": "a"}], answered=True)["messages"] == whole
    assert first([{"text": "t"}], answered=True) == {"text": "t"}
    for row, message in [
        ({"prompt": "q"}, "a row to imitate"),
        ({"prompt": whole, "completion": "b"}, "cannot follow"),
    ]:
        with pytest.raises(ConfigError, match=message):
            first([row], answered=True)
