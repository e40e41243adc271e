"""A PC with numpy 2 heads three boards with Debian's numpy, each in a network namespace.

This process is a driver on the PC. ci/platforms/boards runs it.
"""

import os
import pickle
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from itertools import permutations
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import raylite as ray
from support import numpy_values
from support.machines import Network

PC, BOARDS = "x86_64", ["armv7l", "aarch64", "i686"]
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TOOLS = Path(sys.executable).parent

cloudpickle.register_pickle_by_value(sys.modules[__name__])
cloudpickle.register_pickle_by_value(numpy_values)


@pytest.fixture(scope="module", autouse=True)
def cluster(in_root, tmp_path_factory):
    token = os.urandom(16).hex()
    with closing(Network()) as network, ExitStack() as cleanup:
        patch = cleanup.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAYLITE_TMPDIR", str(tmp_path_factory.mktemp("pc")))
        patch.setenv("RAYLITE_STORAGE_PATH", str(tmp_path_factory.mktemp("results")))
        patch.setenv("RAYLITE_INCLUDE_DASHBOARD", "0")
        patch.setenv("RAYLITE_TOKEN", token)
        pc = network.add_machine()
        with pc.entered():
            flags = "--head", f"--node-ip-address={pc.ip}", "--node-timeout=60"
            subprocess.run([TOOLS / "raylite", "start", *flags], check=True)
        cleanup.callback(subprocess.run, [TOOLS / "raylite", "stop"], check=True)
        for arch in BOARDS:
            folder = f"RAYLITE_TMPDIR=/tmp/board-{os.getpid()}"
            flags = f"--address={pc.ip}:6379", "--num-cpus=2", f'--resources={{"{arch}": 2}}'
            with network.add_machine().entered():
                in_root(arch, folder, f"RAYLITE_TOKEN={token}", "raylite", "start", *flags)
            cleanup.callback(in_root, arch, folder, "raylite", "stop")
        ray.init("auto")
        cleanup.callback(ray.shutdown)
        yield


def on(arch, code):
    return ray.remote(label_selector={"arch": arch})(code)


def facts():
    return os.uname().machine, sys.maxsize.bit_length() + 1, np.__version__[:4]


class Overheated(Exception):
    def __init__(self, celsius, history):
        super().__init__(f"{celsius} degrees")
        self.celsius, self.history = celsius, history


def overheat():
    raise Overheated(np.float32(90.5), np.arange(3))


class Sum:
    total = 0

    def add(self, array):
        self.total = self.total + array
        return self.total


def arrays():
    large = np.arange(1 << 20, dtype=np.int64).reshape(1024, -1) << 20
    return [np.arange(5, dtype=">f4"), large, large.T, large[::3, ::5], np.array(["é", "ab"])]


def exchange_with(arch):
    """Exchange every kind of value and call between this node and the one with `arch`."""
    for ours, theirs in zip(arrays(), ray.get(on(arch, arrays).remote()), strict=True):
        echo = ray.get(on(arch, lambda array: array.copy()).remote(ours))
        assert ours.dtype == theirs.dtype == echo.dtype
        assert np.array_equal(ours, theirs) and np.array_equal(ours, echo)

    numpy_values.check(ray.get(on(arch, numpy_values.make).remote()))
    ray.get(on(arch, numpy_values.check).remote(numpy_values.make()))
    low, generator = np.int64(5), np.random.default_rng(0)  # These travel inside the function.
    drawn = ray.get(on(arch, lambda: generator.integers(low, 2**40)).remote())
    assert drawn == generator.integers(low, 2**40)

    actor = on(arch, Sum).remote()
    sums = ray.get([actor.add.remote(np.full(3, 2**40)) for _ in range(3)])
    assert [each.tolist() for each in sums] == [[n * 2**40] * 3 for n in (1, 2, 3)]

    try:
        ray.get(on(arch, overheat).remote())
    except Overheated as error:
        assert error.celsius == np.float32(90.5) and error.history.tolist() == [0, 1, 2]
        return "exchanged"


def test_labels_choose_each_architecture():
    assert np.__version__.startswith("2.")
    assert sorted(node["Labels"]["arch"] for node in ray.nodes()) == sorted([PC, *BOARDS])
    expected = [("armv7l", 32, "1.24"), ("aarch64", 64, "1.24"), ("i686", 32, "1.24")]
    assert ray.get([on(arch, facts).remote() for arch in BOARDS]) == expected


@pytest.mark.parametrize(("caller", "callee"), list(permutations([PC, *BOARDS], 2)))
def test_tasks_actors_exceptions_and_values(caller, callee):
    assert ray.get(on(caller, exchange_with).remote(callee)) == "exchanged"


@pytest.mark.parametrize("arch", BOARDS)
def test_what_cannot_cross_says_why(arch):
    length = on(arch, lambda value: len(value))
    versions = rf"numpy {re.escape(np.__version__)} cannot be read here, with numpy 1\.24"
    with pytest.raises(pickle.UnpicklingError, match=versions):
        ray.get(length.remote(np.array(["a"], np.dtypes.StringDType())))
    with pytest.raises(pickle.UnpicklingError, match="Convert it to float64"):
        ray.get(length.remote(np.ones(3, np.longdouble)))


def test_an_object_too_large_for_a_board_harms_nothing():
    size = (4 << 30) + 12345
    ref = ray.put(np.zeros(size, np.uint8))
    with pytest.raises(ray.exceptions.RaySystemError, match="This process is 32-bit") as caught:
        ray.get(on("i686", lambda array: len(array)).remote(ref))
    print(caught.value)
    assert ray.get(on("i686", facts).remote())[0] == "i686"
    assert ray.get(on(PC, lambda array: len(array)).remote(ref)) == size


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout


def test_the_example_streams_from_a_board():
    text = run(sys.executable, EXAMPLES / "board_readings.py", "--arch=armv7l", "--batches=3")
    assert "(armv7l)" in text and "batch 3: load" in text


def test_ppo_learns_on_the_pc_from_rollouts_on_armv7():
    from raylite.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("CartPole-v0").debugging(seed=0)
    config.env_runners(num_env_runners=2, custom_resources_per_env_runner={"armv7l": 1})
    algorithm = config.build()
    try:
        while (result := algorithm.train())["timesteps_total"] < 200_000:
            print(result["timesteps_total"], "steps: return", result["episode_reward_mean"])
            if result["episode_reward_mean"] >= 195:
                break
        assert result["episode_reward_mean"] >= 195
        assert "armv7l" not in ray.available_resources() and result["num_healthy_workers"] == 2
    finally:
        algorithm.stop()
