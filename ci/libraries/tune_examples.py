"""Runs the scripts in Ray's tune/examples with --smoke-test, through `raylite run`."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT_S = 900
DEEP_LEARNING = re.compile(
    r"^\s*(import|from) (torch|tensorflow|keras|lightning|transformers|ray\.rllib"
    r"|ray\.tune\.examples\.mnist)",
    re.MULTILINE,
)
LEFT_OUT = {
    "ax_example": "Ax needs PyTorch",
    "pb2_ppo_example": "it trains RLlib's PPO on PyTorch",
}
# One example imports another from Ray's package, which `raylite run` hides.
WITH_NEIGHBOUR = """
import runpy, sys, types
folder = {folder!r}
sys.modules["ray.tune.examples"] = types.ModuleType("ray.tune.examples")
neighbour = sys.modules["ray.tune.examples.pbt_function"] = types.ModuleType("neighbour")
neighbour.pbt_function = runpy.run_path(folder + "/pbt_function.py")["pbt_function"]
runpy.run_path(folder + "/pb2_example.py", run_name="__main__")
"""


def run(path, libraries):
    """Return what went wrong, or None. A script exits with 0 even if its trials fail."""
    with tempfile.TemporaryDirectory() as scratch:
        script = path
        if path.stem == "pb2_example":
            script = Path(scratch, "launch.py")
            script.write_text(WITH_NEIGHBOUR.format(folder=str(path.parent)))
        settings = {
            "RAYLITE_STORAGE_PATH": f"{scratch}/results",
            "TMPDIR": scratch,
            "PYTHONPATH": os.pathsep.join(filter(None, [libraries, os.environ.get("PYTHONPATH")])),
            "PYTHONDONTWRITEBYTECODE": "1",
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        command = [sys.executable, "-m", "raylite", "run", script, "--smoke-test"]
        try:
            done = subprocess.run(
                command,
                cwd=scratch,
                env={**os.environ, **settings},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            return f"It took over {TIMEOUT_S} s."
        results = Path(scratch, "results")
        if (
            done.returncode
            or any(results.rglob("error.txt"))
            or not any(results.rglob("result.json"))
        ):
            return done.stdout[-4000:]
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="ray/tune/examples in Ray's installed package")
    parser.add_argument("names", nargs="*", help="only these scripts, without .py")
    parser.add_argument("--own-libraries", help="may have a folder of packages for each script")
    options = parser.parse_args()
    passed, failed = [], []
    for path in sorted(options.folder.resolve().glob("*.py")):
        source, name = path.read_text(), path.stem
        if "__main__" not in source or (options.names and name not in options.names):
            continue
        reason = LEFT_OUT.get(name, "it needs a deep-learning framework")
        if name in LEFT_OUT or DEEP_LEARNING.search(source):
            print(f"left out  {name}: {reason}")
            continue
        started = time.monotonic()
        failure = run(path, options.own_libraries and f"{options.own_libraries}/{name}")
        (passed if failure is None else failed).append(name)
        verdict = "passed" if failure is None else "FAILED"
        print(f"{verdict:9} {name} ({time.monotonic() - started:.0f} s)", flush=True)
        if failure is not None:
            print(failure)
    print(f"{len(passed)} passed, {len(failed)} failed.")
    sys.exit(bool(failed) or not passed)


if __name__ == "__main__":
    main()
