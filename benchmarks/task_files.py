"""What a million-row task file costs before the first step, beside `datasets.load_dataset` on the same file.

    python -m benchmarks.task_files [--rows N] [--formats jsonl json csv parquet] [--layout plain|verl]

Rows are about 500 bytes, like GSM8K's. Each figure is from a fresh process with a cold `datasets` cache, and is the
excess over a file of 100 rows. It covers loading, the fingerprint, and 256 rows in shuffled order.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

FORMATS = ("jsonl", "json", "csv", "parquet")
DRAWS = 256


def make_rows(count: int, layout: str) -> Iterator[dict]:
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(5000)]
    texts = [" ".join(generator.choices(words, k=39)) for _ in range(1000)]
    for index in range(count):
        question, answer = f"{index}, {texts[index % 1000]}?", f"{texts[index % 997]}\n#### {index}"
        if layout == "plain":
            yield {"question": question, "answer": answer}
        else:
            yield {
                "data_source": "benchmark",
                "prompt": [{"role": "user", "content": question}],
                "reward_model": {"style": "rule", "ground_truth": str(index)},
                "extra_info": {"index": index, "answer": answer},
            }


def write(path: Path, rows: Iterator[dict]) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        batches = iter(lambda: list(islice(rows, 20_000)), [])
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, batches)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            for index, row in enumerate(rows):
                if not index:
                    writer.writerow(row)
                writer.writerow(cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values())
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines((",\n" if index else "[") + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")


def load(loader: str, path: str) -> None:
    """Runs in the fresh process, and prints its seconds and peak megabytes."""
    if loader == "agentrl":
        from agentrl.tasks import TaskSet

        start = time.perf_counter()
        tasks = TaskSet.load(path)
        tasks.fingerprint()
        for position in range(DRAWS):
            tasks.draw(position)
    else:
        import datasets

        start = time.perf_counter()
        kind = Path(path).suffix[1:].replace("jsonl", "json")
        dataset = datasets.load_dataset(kind, data_files=path, split="train", cache_dir=f"{path}.cache").shuffle(0)
        for position in range(DRAWS):
            dataset[position % len(dataset)]
    seconds = time.perf_counter() - start
    # Not getrusage, whose peak is inherited from the parent.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(seconds, int(peak.split()[1]) / 1024)


def measure(loader: str, path: Path) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.task_files", "--load", loader, str(path)]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    return [float(figure) for figure in subprocess.check_output(command, env=offline).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--layout", choices=("plain", "verl"), default="plain")
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        return load(*options.load)
    for suffix in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            small, large = Path(folder, f"small.{suffix}"), Path(folder, f"large.{suffix}")
            write(small, make_rows(100, options.layout))
            write(large, make_rows(options.rows, options.layout))
            print(f"{suffix}, {options.rows:,} rows, {large.stat().st_size / 1e6:.0f} MB")
            seconds = {}
            for loader in ("agentrl", "datasets"):
                (small_s, small_mb), (large_s, large_mb) = measure(loader, small), measure(loader, large)
                seconds[loader] = large_s - small_s
                print(f"  {loader:9} {seconds[loader]:+6.2f} s {large_mb - small_mb:+6.0f} MB", flush=True)
            print(f"  speed-up  {seconds['datasets'] / seconds['agentrl']:6.2f}x")


if __name__ == "__main__":
    main()
