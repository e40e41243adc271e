"""benchmarks/simulated_scale.py still runs, and prints the rows that docs/limits.md holds."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIMED_ROW = re.compile(r"^\| ([^|]+) \| [\d.,]+ [µm]s\b", re.MULTILINE)


def test_the_page_has_the_rows_that_the_script_prints(start_python):
    script = start_python(ROOT / "benchmarks/simulated_scale.py", "--workers=2", "--nodes=4")
    rows = TIMED_ROW.findall(script.finish().stdout)
    assert "A join" in rows
    assert rows == TIMED_ROW.findall((ROOT / "docs/limits.md").read_text("utf-8"))
