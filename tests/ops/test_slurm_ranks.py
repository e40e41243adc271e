"""`raylite slurm` with the variables that srun would set. ci/clusters/slurm uses a real Slurm."""

import os
import signal
import sys

import pytest

from raylite._ops.slurm.step import Step

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_CPUS_ON_NODE": "1", "SLURM_GTIDS": "0"}
SCRIPT = "import ray; ray.init(); print(ray.cluster_resources()['CPU']); raise SystemExit(9)"


@pytest.fixture
def run_ranks(machine, tmp_path):
    def run_ranks(*flags_of_rank_1):
        shared = tmp_path / "shared"
        shared.mkdir()
        step = {**STEP, "SLURM_STEP_NUM_TASKS": 2, "SLURM_MEM_PER_NODE": 200}
        step["PATH"] = shared  # No Slurm that this machine may have is asked.
        machines = [machine(f"m{rank}", **step, SLURM_PROCID=rank) for rank in (0, 1)]
        flags = "slurm", "--interface=lo", "--shared-dir", shared
        second = machines[1].begin(*flags, *flags_of_rank_1, "--", "false")
        first = machines[0].begin(*flags, "--", sys.executable, "-c", SCRIPT)
        second.finish()
        first.process.wait()
        assert [os.listdir(folder) for folder in (shared, *(m.root for m in machines))] == [[]] * 3
        return first

    return run_ranks


def test_the_command_runs_once_on_both_nodes(run_ranks):
    first = run_ranks().finish(9)
    assert first.stdout == "2.0\n" and "2 nodes: 2 CPU, 0 GPU, 400.0 MiB" in first.stderr


def test_a_rank_that_cannot_start_is_named_and_the_command_is_not_run(run_ranks):
    first = run_ranks(f"--object-store-memory={2**30}").finish(1)
    assert first.stdout == "" and "Rank 1" in first.stderr and "--mem" in first.stderr


def test_ranks_report_over_tls_unless_all_turn_it_off(machine, tmp_path):
    step = {**STEP, "SLURM_STEP_NUM_TASKS": 2, "SLURM_MEM_PER_NODE": 200, "PATH": tmp_path}
    first, second = (machine(f"m{rank}", **step, SLURM_PROCID=rank) for rank in (0, 1))
    flags = "slurm", "--interface=lo", "--shared-dir", tmp_path
    command = "--", sys.executable, "-c", SCRIPT
    leader = first.begin(*flags, *command)
    refusal = second.run(*flags, "--no-tls", *command, code=1).stderr
    assert "cannot reach rank 0" in refusal and "TLS is on there but not here" in refusal
    leader.process.terminate()
    leader.finish(128 + signal.SIGTERM)

    leader = first.begin(*flags, "--no-tls", *command)
    second.run(*flags, "--no-tls", *command)
    assert leader.finish(9).stdout == "2.0\n"


@pytest.mark.parametrize("number", [None, "4294967290"])
def test_it_needs_srun(number):
    with pytest.raises(ValueError, match="started by srun"):
        Step({"SLURM_JOB_ID": "7", "SLURM_STEP_ID": number})


@pytest.mark.parametrize(
    ("binding", "has_node"),
    [
        ({}, False),
        ({"SLURM_TRES_PER_TASK": "cpu:2"}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, False),
        ({"SLURMD_TRES_BIND": "gpu:per_task:2"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu:2,gres/gpu:1"}, True),
    ],
)
def test_a_machine_s_second_task_is_a_node_only_if_gpus_are_bound(binding, has_node):
    second = {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_GTIDS": "0,1"}
    assert Step({**STEP, **second, **binding}).has_node == has_node
