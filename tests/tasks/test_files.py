import csv
import gzip
import json
import pickle
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agentrl.errors import ConfigError, TaskError
from agentrl.tasks import Source, TaskSet, json_files, text_files

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet"]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, row_group_size=7)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-8")
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def read(spec, **options):
    return [draw.task for draw in TaskSet.load(spec, **options).once()]


def file_of(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("suffix", FORMATS)
def test_random_text_comes_back_exactly_across_chunk_edges(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(json_files, "_CHUNK", 16)
    monkeypatch.setattr(text_files, "_BATCH_BYTES", 100)
    generator = random.Random(0)

    def text():
        return "".join(generator.choices("ab0 ,;\t\n\"'\\{}[]:é黑👩\u2028\x85", k=generator.randrange(40)))

    rows = [{"prompt": "q" + text(), "answer": text()} for _ in range(300)]
    assert read(write(tmp_path / f"tasks.{suffix}", rows)) == rows


@pytest.mark.parametrize("suffix", FORMATS)
def test_answers_that_look_like_numbers_stay_as_typed(tmp_path, suffix):
    answers = ["007", "1e3", "2.50", "NA", "true", "12345678901234567890"]
    path = write(tmp_path / f"tasks.{suffix}", [{"prompt": "q", "answer": answer} for answer in answers])
    assert [task["answer"] for task in read(str(path))] == answers


def test_json_numbers_are_numbers_that_print_as_typed(tmp_path):
    typed = ["1e3", "2.50", "0.1", "7", "0.12345678901234567890123"]
    path = file_of(tmp_path, "t.jsonl", "".join(f'{{"prompt": "q", "answer": {text}}}\n' for text in typed))
    answers = pickle.loads(pickle.dumps([task["answer"] for task in read(path)]))
    assert [f"{answer}" for answer in answers] == typed
    assert answers == [float(text) for text in typed]


def test_rows_with_different_nested_keys_get_no_null_padding(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "a"}], "info": {"x": 1, "deep": [{"k": "v"}]}},
        {"messages": [{"role": "user", "content": "b", "name": "n"}], "info": {"y": [1, None], "deep": [{"j": 2}]}},
        {"prompt": "c", "extra": True},
    ]
    for suffix in ("jsonl", "parquet"):
        tasks = read(write(tmp_path / f"tasks.{suffix}", rows))
        assert tasks == rows
        assert json.loads(json.dumps(tasks)) == rows


def test_parquet_maps_categories_and_json_become_plain(tmp_path):
    columns = {
        "prompt": pa.array(["a"]).dictionary_encode(),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"k": [1]}'], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == [{"prompt": "a", "map": {"k": 1}, "json": {"k": [1]}}]


A, B = '{"prompt": "a", "answer": "007"}', '{"prompt": "b", "answer": "1e3"}'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", f"\ufeff{A}\r\n\r\n{B}"),
        ("t.jsonl", f"{A}\r{B}\r"),
        ("t.jsonl", f"{A}\n{B}\n\n \n"),
        ("t.jsonl", f"[{A},{B}]"),
        ("t.JSON", f"{A}\n{B}\n"),
        ("t.csv", "\ufeffprompt;answer\r\na;007\r\n;\r\n\r\nb;1e3\r\n"),
        ("t.csv", "sep=;\nprompt;answer\na;007\nb;1e3"),
        ("t.csv", 'prompt, answer\na, "007"\nb, 1e3\n'),
        ("t.csv", ",prompt,answer,\n0,a,007,\n1,b,1e3,\n"),
        ("t.csv", "My tasks, 2024\n\nprompt;answer\na;007\nb;1e3\n"),
        ("t.csv", "My tasks,\nprompt,answer\na,007\nb,1e3\n"),
        ("t.tsv", 'prompt;answer\n"a";007\nb;1e3\n'),
        ("t.tsv", "My tasks\nprompt\tanswer\na\t007\nb\t1e3\n"),
        ("t.tsv", '"prompt"\t"answer"\n"a"\t"007"\n"b"\t"1e3"\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(file_of(tmp_path, name, content)) == [json.loads(A), json.loads(B)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", f'{A}\n{B}\n\n{{"prompt": "c"\n{A}\n', "line 4: not valid JSON"),
        ("t.jsonl", f'{A}\n{{"prompt": "c", "answer": 007}}\n', "line 2: not valid JSON.*07"),
        ("t.jsonl", f"{A}\n{B}\n[1]\n", "line 3: a task must be a dict"),
        ("t.jsonl", f'{A}\n{{"text": "c"}}\n', r"line 2: no prompt among the columns \['text'\]"),
        ("t.jsonl", f'{A}\n{{"prompt": " "}}\n', "line 2: `prompt` is empty"),
        ("t.jsonl", '{"prompt": 3}', "line 1: `prompt` must be text"),
        ("t.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: 'prompt' appears twice"),
        ("t.jsonl", '{"messages": [{"role": "human", "content": "a"}]}', "line 1: .*role"),
        ("t.csv", "prompt\ndéjà été\n".encode() + b"caf\xe9\n", "line 3: not UTF-8"),
        pytest.param("t.jsonl", f'{A}\n{B}\n{{"x": {"[" * 100_000}', "line 3: .*recursion", id="nesting"),
        ("t.json", f"[\n{A},\n{B}\n{A}]", "line 4: not valid JSON"),
        ("t.json", f"[\n{A},\n{B},", "line 3: not valid JSON"),
        ("t.json", f"[{A}]\n[{B}]", "line 2: .*more text follows"),
        ("t.json", f'{{"data": [{A}]}}', "line 1: expected a list"),
        ("t.csv", 'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: 3 cells, but the header has 2"),
        ("t.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: .*stray quote"),
        ("t.csv", "prompt,answer,answer\na,1,2\n", "line 1: the column 'answer' appears twice"),
        ("t.csv", "prompt,answer\na,1\nprompt,answer\n", "line 3: the header appears again"),
        ("t.csv", "prompt,answer,n\na,1,2\nTotal,,2\n", "line 3: .*totals"),
        ("t.csv", "text,kind\na,question\nb,fact\n", "line 2: no prompt among"),
        ("t.tsv", 'prompt\n"a\nb"\n', "line 2: this quote may be text"),
        ("t.jsonl.gz", gzip.compress(A.encode())[:-9], "ended before"),
        ("t.jsonl.gz", gzip.compress(f"{A}\n[1]".encode()), "line 2: a task must be a dict"),
        ("t.xlsx", "not a workbook", "not a readable workbook"),
        ("t.csv", "prompt,answer\n", "holds no tasks"),
        ("t.csv", "", "holds no tasks"),
        ("t.jsonl", "\n", "holds no tasks"),
        ("t.json", "[]", "holds no tasks"),
        ("t.parquet", "not parquet", "not a readable Parquet file"),
        ("t.txt", "a", "must end in one of"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        TaskSet.load(file_of(tmp_path, name, content))


@pytest.mark.parametrize(
    ("suffix", "place"), [("jsonl", "line 151"), ("json", "line 602"), ("csv", "line 152"), ("parquet", "row 151")]
)
def test_a_missing_prompt_is_found_at_load_however_far_down(tmp_path, monkeypatch, suffix, place):
    monkeypatch.setattr(text_files, "FULLY_CHECKED", 10)
    rows = [{"prompt": "" if index == 150 else "q", "answer": "1"} for index in range(200)]
    with pytest.raises(ConfigError, match=f"{place}: `prompt` is empty"):
        TaskSet.load(write(tmp_path / f"t.{suffix}", rows))


def test_a_subtler_fault_far_down_is_found_when_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "FULLY_CHECKED", 1)
    tasks = TaskSet.load(file_of(tmp_path, "t.jsonl", f'{A}\n{{"prompt": [1]}}\n'))
    with pytest.raises(TaskError, match=r"t\.jsonl, line 2: a message must be"):
        list(tasks.once())


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_a_row_past_the_size_limit_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(json_files, "_CHUNK", 16)
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(ConfigError, match="a task may have at most"):
        TaskSet.load(write(tmp_path / f"t.{suffix}", [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c" * 1000}]))


def test_a_missing_file_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read the task file data/missing\.jsonl"):
        TaskSet.load("data/missing.jsonl")
    with pytest.raises(ConfigError, match="neither a file"):
        TaskSet.load(str(tmp_path / "missing"))
    with pytest.raises(ConfigError, match="not a hub data set"):
        TaskSet.load(Source(file_of(tmp_path, "t.jsonl", A), split="test"))


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_fingerprint_follows_the_data_and_a_run_keeps_what_it_loaded(tmp_path, suffix):
    rows = [{"prompt": f"q{index}"} for index in range(50)]
    path = write(tmp_path / f"a.{suffix}", rows)
    loaded, moved = TaskSet.load(path), TaskSet.load(shutil.copy(path, tmp_path / f"b.{suffix}"))
    write(path, [*rows[:25], {"prompt": "q99"}, *rows[26:]])
    assert loaded.fingerprint() == moved.fingerprint() != TaskSet.load(path).fingerprint()
    assert [draw.task for draw in loaded.once()] == rows
    assert [loaded.draw(n).id for n in range(60)] == [moved.draw(n).id for n in range(60)]
