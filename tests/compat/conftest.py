import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from compat.engine import ENGINE, ray
from compat.support import RESOURCES, Gate, Tally

TESTS = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="module")
def environment():
    """Lets workers import `compat`, and hides the machine's real GPUs and clusters."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_DEDUP_LOGS", "0")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="module")
def cluster(environment):
    context = ray.init(
        num_cpus=RESOURCES["CPU"],
        num_gpus=RESOURCES["GPU"],
        resources={"widget": RESOURCES["widget"]},
        object_store_memory=256 * 2**20,
        namespace="compat",
        include_dashboard=False,
    )
    yield context
    ray.shutdown()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def attempts(tmp_path):
    return Tally(tmp_path / "attempts")


@pytest.fixture
def run_script(environment, tmp_path):
    """Runs source as `__main__`, with the engine imported as `ray`, and returns its output.

    The script's folder is `tmp_path`, and its working directory is another one.
    """

    def run(source):
        script = tmp_path / "script.py"
        script.write_text(f"import {ENGINE} as ray\n{textwrap.dedent(source)}")
        elsewhere = tmp_path / "elsewhere"
        elsewhere.mkdir(exist_ok=True)
        result = subprocess.run(
            [sys.executable, script], cwd=elsewhere, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run
