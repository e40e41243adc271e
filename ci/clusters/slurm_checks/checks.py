"""`raylite slurm` under a real Slurm. Run these through ci/clusters/slurm."""

import json
import os
import re
import shlex
import stat
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from site_of_slurm import NODES, Site, has_cgroups_v1

from support import PATIENCE_S, wait_until

TRAIN = Path(__file__).with_name("train.py")
MIB = 1 << 20


@pytest.fixture(scope="module", params=["cgroup", "linuxproc"])
def running_site(request, tmp_path_factory):
    if request.param == "cgroup" and not has_cgroups_v1():
        pytest.skip("needs cgroups v1, since Slurm asks systemd for those of v2")
    with Site(tmp_path_factory.mktemp("site"), request.param) as site:
        site.start()
        yield site


@pytest.fixture
def site(running_site):
    """The shared Slurm. After each check, raylite must have left no file or process."""
    yield running_site
    running_site.ask("scancel", "--user=root")
    running_site.await_idle()
    assert running_site.leftovers() == []


def command(*arguments, flags=()):
    return "python", "-m", "raylite", "slurm", *flags, "--", "python", TRAIN, *arguments


def srun(site, options, *arguments, flags=(), **variables):
    return site.begin("srun", *options.split(), *command(*arguments, flags=flags), **variables)


def sbatch(site, options, *arguments):
    """Return the job's id, and a function that reads its output."""
    script = f"trap : TERM USR1; srun {shlex.join(map(str, command(*arguments)))}; echo CODE $?"
    job = site.ask("sbatch", "--parsable", *options.split(), "--wrap", script)
    path = site.home / f"slurm-{job}.out"
    return job, lambda: path.read_text() if path.exists() else ""


def finish(process, code=0):
    assert process.wait(2 * PATIENCE_S) == code, process.output()
    return process.output()


def nodes_in(text, mark="NODES"):
    (line,) = re.findall(f"^{mark} (.*)", text, re.MULTILINE)  # The script ran once.
    return json.loads(line)


def started(output):
    wait_until(lambda: re.search("^NODES .*\n", output(), re.MULTILINE))
    return nodes_in(output())


def memory_mib(node):
    return (node["memory"] + node["object_store_memory"]) / MIB


def test_three_machines_with_their_limits_and_the_exit_code(site):
    text = finish(srun(site, "-N3 -c1 --mem=600M --gpus-per-node=2", "exit", "42"), 42)
    nodes = nodes_in(text)
    assert [node["host"] for node in nodes] == list(NODES) and "3 nodes: 3 CPU, 6 GPU" in text
    for node in nodes:
        assert (node["CPU"], node["GPU"], node["gpus"]) == (1, 2, "0,1")
        assert node["ip"] == site.machines[node["host"]].ip
        assert 500 < memory_mib(node) <= 600
        assert node["object_store_memory"] / MIB == pytest.approx(0.3 * memory_mib(node), abs=1)


def test_the_tasks_of_a_machine_are_one_node(site):
    nodes = nodes_in(finish(srun(site, "-N2 -n4 --mem-per-cpu=400M --gpus-per-node=3")))
    assert [(node["CPU"], node["cpus"], node["GPU"]) for node in nodes] == [(2, 2, 3)] * 2
    assert all(650 < memory_mib(node) <= 800 for node in nodes)


def test_tasks_with_gpus_of_their_own_are_a_node_each(site):
    nodes = nodes_in(finish(srun(site, "-N1 -n2 --gpus-per-task=2 --mem-per-gpu=250M")))
    assert [(node["CPU"], node["gpus"]) for node in nodes] == [(1, "0,1"), (1, "2,3")]
    assert all(400 < memory_mib(node) <= 500 and node["ip"] == "127.0.0.1" for node in nodes)


def test_a_step_gets_its_own_share_of_the_allocation(site):
    inner = "srun", "-n1", "-c1", "--mem=400M", "--gpus=1", *command()
    text = finish(site.begin("salloc", "-N1", "-n2", "--mem=2000M", "--gpus=4", *inner))
    (node,) = nodes_in(text)
    assert (node["CPU"], node["GPU"]) == (1, 1) and memory_mib(node) <= 400


def test_a_task_over_the_memory_limit_fails_by_name(site):
    if site.tracking != "cgroup":
        pytest.skip("this Slurm enforces no limit")
    text = finish(srun(site, "-N1 --mem=500M", "hog"), 1)
    assert "OutOfMemoryError" in text and "500.0 MiB" in text


def test_two_jobs_share_two_machines_and_keep_their_tokens_private(site):
    gates = [site.home / f"gate{number}" for number in (1, 2)]
    jobs = [srun(site, "-w n1,n2 -c1 --gpus-per-node=2", "hold", gate) for gate in gates]
    clusters = [started(job.output) for job in jobs]
    assert [[node["CPU"] for node in nodes] for nodes in clusters] == [[1, 1], [1, 1]]
    assert sorted(nodes[0]["gpus"] for nodes in clusters) == ["0,1", "2,3"]

    files = list(site.folder.glob("disks/*/raylite-*/slurm-*/cluster_token"))
    tokens = {path.read_text().strip() for path in files}
    assert (len(files), len(tokens)) == (4, 2) and not list(site.home.glob(".raylite*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    texts = [path.read_text() for path in site.folder.glob("disks/*/raylite-*/*/*/logs/*")]
    texts += [path.read_text() for path in site.folder.glob("*.out")]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            texts.append(str([process.cmdline(), process.environ()]))
    for token in tokens:
        assert not [text for text in texts if token in text or token.encode().hex() in text]

    assert "No node of yours" in site.ask("python", "-m", "raylite", "stop", on="n1")
    status = re.search("on (n.): (raylite status .*)", jobs[0].output())
    assert "Nodes (2 alive)" in site.ask("python", "-m", *status[2].split(), on=status[1])
    for job, gate, nodes in zip(jobs, gates, clusters, strict=True):
        gate.touch()
        assert nodes_in(finish(job), "AGAIN") == nodes


def test_the_token_waits_in_a_private_file_and_late_ranks_are_named(site):
    script = f"[ $SLURM_PROCID = 1 ] || exec {shlex.join(map(str, command(flags=['--timeout=3'])))}"
    job = site.begin("srun", "-N2", "sh", "-c", script)
    (path,) = wait_until(lambda: list(site.home.glob(".raylite-slurm-*")))
    with suppress(FileNotFoundError):  # The temporary file, which has been renamed since.
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    text = finish(job, 1)
    assert "1 of the 2 ranks (1) did not report in 3 s" in text and "NODES" not in text


@pytest.mark.parametrize("folder", ["local", "missing"])
def test_sbcast_stands_in_for_a_shared_folder(site, folder):
    flags = "--shared-dir", site.folder / folder, "--tls", "--interface=eth0"
    assert len(nodes_in(finish(srun(site, "-N3 -n4", flags=flags)))) == 3
    assert not list(site.folder.glob("disks/*/.raylite*"))


def test_failures_of_the_command_and_of_the_start(site):
    logs = site.home / "logs"
    finish(srun(site, "-N2 --kill-on-bad-exit", "crash", flags=["--keep-logs", logs]), 137)
    assert len(list(logs.glob("*/daemon.log"))) == 2
    missing = site.begin("srun", "-N2", *command()[:5], "no-such-program")
    assert "Cannot run no-such-program" in finish(missing, 127)
    text = finish(srun(site, "-N2 --gpus-per-node=1", flags=["--num-gpus=2"]), 2)
    assert "lists only 1" in text and "NODES" not in text
    assert "must be started by srun" in finish(site.begin("salloc", *command()), 2)


def test_under_a_terminal_the_command_can_read_it(site):
    program = "import ray; ray.init(); print('READ', input().upper())"
    line = shlex.join(["srun", "--pty", "-N2", *command()[:6], "-c", program])
    typing = "while ! grep -q 'The cluster' typescript; do sleep 0.1; done 2>&-; echo typed"
    script = f"({typing}) | script --flush --return --command {shlex.quote(line)}"
    assert "READ TYPED" in finish(site.begin("sh", "-c", script))


def test_scancel_lets_the_script_save_its_work(site):
    job, output = sbatch(site, "-N2", "hold", "never")
    nodes = started(output)
    site.ask("scancel", job)
    site.await_idle()
    assert "GOT SIGTERM" in output()
    if site.tracking == "cgroup":
        assert nodes_in(output(), "AGAIN") == nodes


def test_a_warning_signal_reaches_the_script_and_spares_the_nodes(site):
    job, output = sbatch(site, "-N2", "hold", "never")
    nodes = started(output)
    site.ask("scancel", "--signal=USR1", job)
    site.await_idle()
    assert "GOT SIGUSR1" in output() and "CODE 0" in output()
    assert nodes_in(output(), "AGAIN") == nodes


def test_the_next_job_removes_what_a_killed_one_left(site):
    job = srun(site, "-w n1,n2", "hold", "never")
    started(job.output)
    site.ask("scancel", "--signal=KILL", site.ask("squeue", "--steps", "-h", "-o", "%i"))
    finish(job, 137)
    site.await_idle()
    assert [each.name[-5:] for each in sorted(site.leftovers())] == ["rank0", "rank1"]
    finish(srun(site, "-w n1,n2"))


def test_the_others_go_when_rank_0_is_killed(site):
    job = srun(site, "-w n1,n2", "hold", "never")
    started(job.output)
    (script,) = [each for each in psutil.process_iter() if each.cmdline()[1:2] == [str(TRAIN)]]
    script.parent().kill()
    finish(job, 137)
    assert os.listdir(site.folder / "disks/n2/raylite-0") == []
    finish(srun(site, "-w n1"))
