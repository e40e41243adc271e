"""Times five jobs on raylite.data, Ray Data and DuckDB, and prints a table.

Each job runs in a process of its own with default options, once to warm up and then three times,
and every result is checked. Run it through ci/no-network, since Ray probes outside addresses.
"""

import argparse
import importlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

ROWS, FILES, KEYS, RUNS = 10_000_000, 10, 100_000, 3


def make_files(folder):
    for number in range(FILES):
        random, rows = np.random.default_rng(number), ROWS // FILES
        table = pa.table(
            {
                "key": random.permutation(rows) % KEYS,
                "flag": random.permutation(rows) % 2,
                "price": random.random(rows),
                "text": pa.array(random.integers(1 << 40, size=rows)).cast(pa.string()),
            }
        )
        pq.write_table(table, f"{folder}/{number}.parquet", row_group_size=rows // 4)


def small(data, _):
    rows = data.range(1000).map(lambda row: {"key": row["id"] % 10, "one": 1})
    assert [row["sum(one)"] for row in rows.groupby("key").sum("one").take_all()] == [100] * 10


def rewrite(engine, folder):
    def compute(table):
        table = table.append_column("taxed", pc.multiply(table["price"], 1.2))
        return table.filter(pc.equal(table["flag"], 1))

    out = tempfile.mkdtemp()
    if hasattr(engine, "sql"):
        query = f"select *, price * 1.2 taxed from '{folder}/*.parquet' where flag = 1"
        engine.sql(query).write_parquet(f"{out}/all.parquet")
    else:
        engine.read_parquet(folder).map_batches(compute, batch_format="pyarrow").write_parquet(out)
    assert sum(file.count_rows() for file in pq.ParquetDataset(out).fragments) == ROWS // 2
    shutil.rmtree(out)


def group_by(engine, folder):
    if hasattr(engine, "sql"):
        sums = engine.sql(f"select key, sum(flag) from '{folder}/*.parquet' group by key").df()
    else:
        sums = engine.read_parquet(folder).groupby("key").sum("flag").to_pandas()
    assert (len(sums), sums["sum(flag)"].sum()) == (KEYS, ROWS // 2)


def sort(engine, folder):
    if hasattr(engine, "sql"):
        tables = engine.sql(f"from '{folder}/*.parquet' order by price").to_arrow_reader()
    else:
        rows = engine.read_parquet(folder).sort("price")
        tables = rows.iter_batches(batch_size=None, batch_format="pyarrow")
    seen, last = 0, 0.0
    for table in filter(len, tables):
        prices = table["price"].to_numpy()
        assert np.all(np.diff(prices, prepend=last) >= 0)
        seen, last = seen + len(prices), prices[-1]
    assert seen == ROWS


def inference(data, _):
    import torch

    class Model:
        def __init__(self):
            self.weights = torch.ones(32)

        def __call__(self, batch):
            return {"score": (torch.tensor(batch["data"]) @ self.weights).numpy()}

    rows = data.from_numpy([np.ones((25_000, 32), "f4")] * 8)
    scores = rows.map_batches(Model, batch_size=64, compute=data.ActorPoolStrategy(size=1))
    assert scores.sum("score") == 200_000 * 32


JOBS = {
    "1,000 rows through a map and a group-by": small,
    "Read, compute, filter and write": rewrite,
    "Group by 100,000 keys": group_by,
    "Sort": sort,
    "A PyTorch actor on 200,000 rows, in batches of 64": inference,
}
ENGINES = {"raylite": "raylite", "ray": "Ray Data", "duckdb": "DuckDB"}


def measure(name, title, folder):
    engine = importlib.import_module(name)
    if name != "duckdb":
        engine.init(include_dashboard=False)
        engine = importlib.import_module(f"{name}.data")
    seconds = []
    for _ in range(1 + RUNS):
        began = time.perf_counter()
        JOBS[title](engine, folder)
        seconds.append(time.perf_counter() - began)
    print("\nSECONDS", json.dumps(seconds))


def timed(name, title, folder):
    """Return the seconds of each run, the first one first."""
    command = [sys.executable, __file__, "--measure", name, title, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.rpartition("\nSECONDS")[2].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    if arguments := parser.parse_args().measure:
        return measure(*arguments)
    print(f"| Job, s | {' | '.join(ENGINES.values())} | Times Ray | raylite's first run |")
    print("|---|" + "--:|" * 5)
    with tempfile.TemporaryDirectory() as folder:
        make_files(folder)
        for title, job in JOBS.items():
            names = list(ENGINES)[: 2 if job in (small, inference) else 3]
            runs = {name: timed(name, title, folder) for name in names}
            medians = {name: statistics.median(runs[name][1:]) for name in names}
            cells = [
                f"{medians[name]:.3g} ±{np.ptp(runs[name][1:]) / 2 / medians[name]:.0%}"
                if name in runs
                else ""
                for name in ENGINES
            ]
            more = f"{medians['ray'] / medians['raylite']:.0f} | {runs['raylite'][0]:.2g}"
            print(f"| {title} | {' | '.join(cells)} | {more} |", flush=True)


if __name__ == "__main__":
    main()
