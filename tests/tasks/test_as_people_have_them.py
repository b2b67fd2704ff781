"""Folders, globs, compressed files, workbooks, encodings, and the row layouts of other frameworks."""

import datetime
import gc
import json
import weakref

import openpyxl
import pytest
from PIL import Image
from xopen import xopen

from agentrl.errors import ConfigError
from agentrl.messages import opening_messages
from agentrl.rewards import reference_answer
from agentrl.tasks import Source, TaskSet, streams
from tests.tasks.test_files import FORMATS, file_of, read, write

TYPED = [{"prompt": f"q{n}", "answer": answer} for n, answer in enumerate(["007", "1e3", "2020-01-05"] * 2)]


def say(role, content):
    return {"role": role, "content": content}


def prompts(spec, **options):
    return [task["prompt"] for task in read(spec, **options)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_folder_a_glob_and_a_list_read_as_each_file_alone(tmp_path, suffix):
    folder = tmp_path / "sums [v2]"
    folder.mkdir()
    paths = [
        write(folder / f"{name}.{suffix}", TYPED[2 * n : 2 * n + 2])
        for n, name in enumerate(["extra", "more", "train"])
    ]
    for name in ("README.md", f".hidden.{suffix}", "~$open.xlsx", "dataset_info.json"):
        (folder / name).write_text("no tasks")
    for spec in (folder, f"{folder}/", paths, [folder], f"{tmp_path}/sums*/*.{suffix}", f"{tmp_path}/**/*.{suffix}"):
        assert read(spec) == TYPED
    assert read(f"{folder}::train[1:3]+train[-1:]") == [*TYPED[1:3], TYPED[-1]]
    before = TaskSet.load(folder).fingerprint()
    write(paths[1], TYPED[:2])
    assert TaskSet.load(folder).fingerprint() != before


def test_each_shard_has_its_own_images_and_names_its_own_faults(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (1, 1)).save(tmp_path / name / "p.png")
        write(tmp_path / name / "t.jsonl", [{"prompt": "q", "image": "p.png"}])
    assert [task["image"] for task in read(tmp_path)] == [str(tmp_path / name / "p.png") for name in "ab"]
    write(tmp_path / "b/u.csv", [{"prompt": "", "answer": "1"}])
    with pytest.raises(ConfigError, match=r"b/u\.csv, line 2: `prompt` is empty"):
        read(tmp_path)
    with pytest.raises(ConfigError, match="no task file matches"):
        read(f"{tmp_path}/*.parquet")


def test_a_folder_with_a_data_set_card_keeps_its_values_as_typed(tmp_path):
    write(tmp_path / "a.csv", TYPED[:2])
    write(tmp_path / "b.csv", TYPED[2:])
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: a.csv\n---\n")
    assert read(tmp_path) == TYPED[:2]


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_compressed_files(tmp_path, suffix, compression):
    plain = write(tmp_path / f"t.{suffix}", TYPED)
    with xopen(f"{plain}.{compression}", "wb", threads=0) as file:
        file.write(plain.read_bytes())
    assert read(f"{plain}.{compression}") == TYPED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-16", "黑 café"),
        ("utf-16", "plain"),
        ("cp1252", "café"),
        ("cp1252", "Größe: “5 €”"),
        ("cp1252", "Perché è così"),
        ("cp1252", "½ cup, naïve"),
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp1251", "Какая столица Франции"),
        ("cp932", "フランスの首都はどこ"),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json"])
def test_the_encodings_of_excel_and_windows(tmp_path, caplog, suffix, encoding, text):
    rows = [*TYPED * 50, {"prompt": text, "answer": "1"}]
    path = write(tmp_path / f"t.{suffix}", rows)
    path.write_bytes(path.read_text(encoding="utf-8").encode(encoding))
    assert read(path) == rows
    assert ("is read as" in caplog.text) == (encoding != "utf-16")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_text_from_the_sheet_that_has_the_tasks(tmp_path):
    cells = {"007": "007", "72": 72, "0.3": 0.1 + 0.2, "0.00001": 1e-5, "TRUE": True, "": None}
    cells["2020-01-05"] = datetime.date(2020, 1, 5)
    table = [["My tasks"], [], ["prompt", "answer"], *(["q", value] for value in cells.values())]
    path = workbook(tmp_path / "t.xlsx", Notes=[["Made in", "May"], ["by", "us"]], Data=table)
    assert read(path) == [{"prompt": "q", "answer": text} for text in cells]
    with pytest.raises(ConfigError, match=r"t\.xlsx, line 11: `prompt` is empty"):
        read(workbook(path, Data=[*table, [None, 1]]))


def test_several_sheets_of_tasks_are_splits(tmp_path):
    path = workbook(tmp_path / "t.xlsx", Train=[["prompt"], ["a"]], Test=[["prompt"], ["b"]])
    assert (prompts(path), prompts(path, held_out_from=[path])) == (["a"], ["b"])
    workbook(path, Easy=[["prompt"], ["a"]], Hard=[["prompt"], ["b"]])
    assert prompts(Source(path, split="Hard")) == prompts(f"{path}::Hard") == ["b"]
    with pytest.raises(ConfigError, match=r"\['Easy', 'Hard'\]"):
        read(path)


@pytest.mark.parametrize(
    "answers", [['"hello"', "b"], ["a", '"', "c", '"', "e"], ['"a" or "b"', '5"'], ['"a, b"', "c, d"], ['""', "b"]]
)
def test_plain_tsv_keeps_its_quotes(tmp_path, answers):
    path = file_of(tmp_path, "t.tsv", "prompt\tanswer\n" + "".join(f"q\t{answer}\n" for answer in answers))
    assert [task["answer"] for task in read(path)] == answers


def test_tsv_as_excel_quotes_it(tmp_path, caplog):
    assert prompts(file_of(tmp_path, "t.tsv", 'prompt\tn\n"say ""hi"""\t1\n"a, b"\t2\n')) == ['say "hi"', "a, b"]
    assert not caplog.text
    assert prompts(file_of(tmp_path, "t.tsv", 'prompt\tn\n"a, b"\t2\n')) == ["a, b"]
    assert "line 2: took the quotes" in caplog.text


def test_one_column_with_commas(tmp_path):
    path = file_of(tmp_path, "t.csv", 'Riddles\n\nquestion\nAdd 1, 2,"3"; then halve\n"Quoted, this one"\n')
    assert prompts(path) == ['Add 1, 2,"3"; then halve', "Quoted, this one"]


@pytest.mark.parametrize("above", ["", "Levels\n\n", "Levels,\n"])
def test_an_envs_table_keeps_its_first_row_though_a_cell_says_question(tmp_path, above):
    path = file_of(tmp_path, "t.csv", f"{above}seed,kind\n1,question\n2,fact\n")
    assert read(path, needs_prompt=False) == [{"seed": "1", "kind": "question"}, {"seed": "2", "kind": "fact"}]


ASKED = [say("system", "s"), say("user", "q")]
SHAREGPT = [{"from": "system", "value": "s"}, {"from": "human", "value": "q"}, {"from": "gpt", "value": "4"}]
PARTS = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "q"}]}]


@pytest.mark.parametrize(
    ("row", "opening"),
    [
        ({"responses_create_params": {"input": ASKED}, "question": "side", "expected_answer": "4"}, ASKED),
        ({"responses_create_params": {"input": "q", "instructions": "s"}, "prompt": "side", "answer": "4"}, ASKED),
        (
            {"responses_create_params": json.dumps({"input": PARTS}), "answer": "4"},
            [say("user", [{"type": "text", "text": "q"}])],
        ),
        ({"instruction": "Add", "input": "2 2", "output": "4"}, [say("user", "Add\n\n2 2")]),
        ({"instruction": "q", "input": "", "output": "4", "system": "s"}, ASKED),
        (
            {"instruction": "q", "output": "4", "history": [["a", "b"]]},
            [say("user", "a"), say("assistant", "b"), say("user", "q")],
        ),
        ({"conversations": SHAREGPT}, ASKED),
        ({"conversations": json.dumps(SHAREGPT[1:]), "system": "s"}, ASKED),
        ({"prompt": ASKED, "reward_spec": {"method": "rule", "ground_truth": "4"}, "solution": "working"}, ASKED),
        ({"prompt": ASKED, "label": "4", "system": "s"}, ASKED),
        ({"question": "q", "system": "s", "answer": "4", "label": "algebra", "videos": []}, ASKED),
        ({"prompt": ASKED, "answer": "4", "system": "t"}, [say("system", "t\n\ns"), ASKED[1]]),
    ],
)
def test_other_frameworks_tasks(row, opening):
    [task] = read([row])
    assert (opening_messages(task), reference_answer(task)) == (opening, "4")
    assert task.get("prompt") != "side"


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT},
        {"instruction": "q", "output": "4", "system": "s"},
        {"prompt": "q", "completion": "4", "system": "s"},
    ],
)
def test_other_frameworks_rows_to_imitate(row):
    assert read([row], answered=True)[0]["messages"] == [*ASKED, say("assistant", "4")]


def test_sharegpt_tool_calls():
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'}
    turns = [SHAREGPT[1], call, {"from": "observation", "value": "4"}, SHAREGPT[2]]
    _, calling, result, _ = read([{"conversations": turns}], answered=True)[0]["messages"]
    assert (calling["tool_calls"][0]["function"], result) == ({"name": "add", "arguments": {"a": 2}}, say("tool", "4"))


@pytest.mark.parametrize("options", [{}, {"answered": True}, {"needs_prompt": False}])
@pytest.mark.parametrize(("column", "value"), [("videos", ["a.mp4"]), ("audios", '["a.wav"]'), ("video", "a.mp4")])
def test_video_and_audio_are_refused(column, value, options):
    with pytest.raises(ConfigError, match=f"`{column}` holds"):
        read([{"prompt": f"<{column.removesuffix('s')}>What is it?", "completion": "a", column: value}], **options)


def test_a_generator_and_what_it_gave_are_freed_once_it_is_out_of_use():
    generator = (row for row in TYPED)
    tasks = TaskSet.load(generator)
    [stream] = tasks.streams().values()
    spool, freed = weakref.ref(stream._taken.spool), weakref.ref(generator)
    del tasks, stream, generator
    gc.collect()
    assert freed() is spool() is None


def test_an_iterator_with_no_weak_reference_is_whole_while_in_use_and_then_freed():
    iterator = map(dict, TYPED)
    assert read(iterator) == read(iter(TYPED)) == read(iterator) == TYPED
    spool = weakref.ref(streams._taken[id(iterator)].spool)
    del iterator
    gc.collect()
    read(iter(TYPED))
    assert spool() is None
