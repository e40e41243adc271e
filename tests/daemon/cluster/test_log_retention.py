"""The logs of ended workers are bounded, and those that errors point to are kept the longest."""

import os
import re
import sys
from pathlib import Path

import pytest

import raylite as ray
from raylite._cli import main
from raylite._daemon.workers import log_retention
from raylite._daemon.workers.log_retention import LogRetention
from raylite.job_submission import JobSubmissionClient
from raylite.util import state
from raylite.util.state.exception import RayStateApiException
from support import wait_until

KEPT_FILES = 500


@ray.remote(max_calls=1, max_retries=0)
def speak(text, code=None):
    for fd in (1, 2) if text else ():
        os.write(fd, text.encode())
    if code is not None:
        os._exit(code)
    return ray.get_runtime_context().get_worker_id()


def names_in(logs):
    return {path.name for path in Path(logs).glob("worker-*")}


def test_orderly_exits_remove_the_oldest_logs_but_not_a_crashs(start):
    start(log_to_driver=False)
    with pytest.raises(ray.exceptions.WorkerCrashedError) as caught:
        ray.get(speak.remote("last words", 3))
    crash_log = Path(re.search(r"Its log is (\S+)\.$", str(caught.value), re.M)[1])
    silent, first = ray.get(speak.remote("")), ray.get(speak.remote("first"))
    first_name = f"worker-{int(first[48:], 16)}.out"
    wait_until(lambda: not state.get_worker(first).is_alive)
    ray.get([speak.remote("hello") for _ in range(KEPT_FILES // 2 + 20)])
    last = ray.get(speak.remote("last"))

    wait_until(lambda: len(names_in(crash_log.parent)) == KEPT_FILES + 2)
    assert "last words" in crash_log.read_text()
    wait_until(lambda: "".join(state.get_log(worker_id=last)) == "last")
    assert "".join(state.get_log(worker_id=silent)) == ""
    with pytest.raises(RayStateApiException, match=f"{first_name} has been removed"):
        list(state.get_log(worker_id=first))


def test_the_command_says_that_a_log_was_removed_and_manifests_drop_it(cluster, folder, capfd):
    head = cluster.add_node(num_cpus=2)
    jobs = JobSubmissionClient(cluster.address)
    source = (
        "import os, raylite as ray; ray.init(log_to_driver=False); "
        "speak = ray.remote(max_calls=1)(lambda: [os.write(fd, b'secret') for fd in (1, 2)]); "
        "ray.get([speak.remote() for _ in range(700)])"
    )
    job = jobs.submit_job(entrypoint=f'{sys.executable} -c "{source}"')
    wait_until(lambda: jobs.get_job_status(job).is_terminal(), 600)
    assert jobs.get_job_status(job) == "SUCCEEDED"
    logs = Path(head.get_session_dir_path(), "logs")
    wait_until(lambda: len(names_in(logs)) <= KEPT_FILES)
    (manifest,) = folder.rglob("job-files-*/*")
    assert len(manifest.read_text().split()) < KEPT_FILES

    assert main(["logs", "worker-20.out", "--address", cluster.address]) == 1
    assert "worker-20.out has been removed" in capfd.readouterr().err
    jobs.delete_job(job)
    wait_until(lambda: not names_in(logs))


class AtOnce:
    def after_writes(self, job):
        job()


def write(retention, folder, stem, has_failed, sizes):
    retention.begin(stem)
    for ending, size in sizes.items():
        (folder / f"{stem}.{ending}").touch()
        os.truncate(folder / f"{stem}.{ending}", size)
    retention.end(stem, has_failed)


@pytest.mark.parametrize("has_failed", [False, True])
def test_bytes_are_bounded_with_the_backups(tmp_path, has_failed):
    retention, sizes = LogRetention(AtOnce(), str(tmp_path)), {"out": 1, "out.3": 100 << 20}
    write(retention, tmp_path, "runtime_env-ab", has_failed, {"log": 100 << 20})
    for number in (1, 2, 3):
        write(retention, tmp_path, f"worker-{number}", has_failed, sizes)
    assert set(os.listdir(tmp_path)) == {f"worker-{n}.{each}" for n in (2, 3) for each in sizes}


def test_the_logs_of_an_earlier_node_count_until_their_number_comes_again(tmp_path, monkeypatch):
    monkeypatch.setattr(log_retention, "_KEPT_FILES", 2)
    for age, name in enumerate(["worker-2.out", "worker-1.out", "worker-9.out", "daemon.log"]):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (100 - age, 100 - age))
    retention = LogRetention(AtOnce(), str(tmp_path))
    assert names_in(tmp_path) == {"worker-1.out", "worker-2.out"}
    retention.begin("worker-1")
    for number in (3, 4):
        write(retention, tmp_path, f"worker-{number}", True, {"err": 1})
    kept = {"daemon.log", "worker-1.out", "worker-3.err", "worker-4.err"}
    assert set(os.listdir(tmp_path)) == kept
