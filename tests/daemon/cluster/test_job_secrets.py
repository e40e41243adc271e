"""A job's variables and files are shown nowhere, and no byte of them outlasts its deletion."""

import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest

import raylite
from raylite import _cli
from raylite._daemon.head.startup import open_journal
from raylite.job_submission import JobSubmissionClient
from raylite.util import state
from support import wait_until
from support.projects import build_wheel, write_tree
from support.residents import counter, get
from support.servers import Redis

FIXTURE = Path(__file__).parents[2] / "fixtures" / "jobs-v1.aof"
VALUE, FILE = "value-hunter2", "file-hunter2"
FAR = {"entrypoint_resources": {"far": 0.1}}
SHOW = "echo $KEY; cat key"
SCRIPT = """
import os, sys, ray

def show():
    print(os.environ["KEY"], open("key").read())

class Keeper:
    def read(self):
        return open("key").read()

ray.init(namespace="tests")
show()
ray.get(ray.remote(show).options(resources={"far": 0.1}).remote())
if "keeper" in sys.argv:
    options = {"name": "keeper", "lifetime": "detached", "max_restarts": 1, "max_task_retries": 1}
    ray.get(ray.remote(Keeper).options(resources={"far": 0.1}, **options).remote().read.remote())
"""
FAILS = """
import os, ray

def fail():
    raise ValueError(os.environ["KEY"])

def crash():
    print(os.environ["KEY"], flush=True)
    os.write(2, os.environ["KEY"].encode())
    os._exit(1)

class Broken:
    def __init__(self):
        fail()

    def use(self):
        pass

far = ray.remote(resources={"far": 0.1})
refs = [far(each).options(max_retries=0).remote() for each in (fail, crash)]
ray.wait([*refs, far(Broken).remote().use.remote()], num_returns=3)
ray.get(refs[0])
"""


def files_with(text, folder):
    found = set()
    # Unlike rglob, this bears the removal of folders meanwhile.
    for path in [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]:
        with suppress(FileNotFoundError):
            if path.is_file() and text.encode() in path.read_bytes():
                found.add(path)
    return found


@pytest.fixture
def env(tmp_path):
    files = write_tree(tmp_path / "project", {"key": FILE, "main.py": SCRIPT})
    return {"env_vars": {"KEY": VALUE}, "working_dir": files}


@pytest.fixture
def redis(tmp_path):
    (tmp_path / "redis").mkdir()
    with Redis(tmp_path / "redis", "--rdbcompression", "no") as server:
        yield server


@pytest.fixture
def start(cluster, folder):
    """Starts a head and a node, each with a cache of its own, and returns a client."""
    clients = []

    def start(**head):
        cluster.add_node(**{"state_dir": str(folder / "state"), **head})
        cluster.far = add_far(cluster, folder)
        clients.append(JobSubmissionClient(cluster.address))
        return clients[0]

    yield start
    for client in clients:
        client.close()


def add_far(cluster, folder):
    return cluster.add_node(resources={"far": 1}, temp_dir=str(folder / "far"))


def run(client, command, env, **options):
    job = client.submit_job(entrypoint=command, runtime_env=env, **options)
    wait_until(lambda: client.get_job_status(job).is_terminal())
    assert client.get_job_status(job) == "SUCCEEDED", client.get_job_info(job).message
    return job


@pytest.mark.parametrize("store", ["file", "Redis"])
def test_a_deleted_job_leaves_no_byte(request, store, env, folder, tmp_path):
    redis = request.getfixturevalue("redis") if store == "Redis" else None
    client = request.getfixturevalue("start")(redis=redis and redis.url)
    env["py_modules"] = [write_tree(tmp_path / "module", {"__init__.py": f"# {FILE}"})]
    other = run(client, "echo kept", None)
    job = run(client, "python main.py", env)
    assert files_with(VALUE, folder / "far") and files_with(FILE, folder / "far")

    assert client.delete_job(job)
    assert not files_with("hunter2", folder)
    if redis:
        redis.cli("SAVE")
        assert files_with(other, tmp_path / "redis")
        assert not files_with("hunter2", tmp_path / "redis")
    assert client.get_job_logs(other) == "kept\n"


def test_all_packages_of_a_job_outlast_its_client(cluster, start, env, tmp_path):
    env["py_modules"] = [write_tree(tmp_path / name, {"__init__.py": name}) for name in "ab"]
    client = start()
    with JobSubmissionClient(cluster.address) as other:
        job = other.submit_job(entrypoint=SHOW, runtime_env=env, entrypoint_resources={"new": 1})
    client.delete_job(run(client, "true", None))  # The head drops the packages that nothing needs.
    cluster.add_node(resources={"new": 1})
    wait_until(lambda: client.get_job_status(job).is_terminal())
    assert client.get_job_logs(job) == f"{VALUE}\n{FILE}"


def test_what_was_installed_from_a_jobs_wheel_goes_too(start, folder, tmp_path):
    client, wheel = start(), build_wheel(tmp_path, "rl_tool", source=f"VALUE = {FILE!r}")
    job = run(client, "python -c 'import rl_tool'", {"py_modules": [wheel]})
    assert any("site-packages" in path.parts for path in files_with(FILE, folder))
    client.delete_job(job)
    assert not files_with("hunter2", folder)


def test_no_listing_shows_a_value(cluster, start, env, machine):
    client = start()
    job = run(client, "python main.py keeper", env)
    assert client.get_job_info(job).runtime_env["env_vars"] == {"KEY": "<redacted>"}
    shown = [machine().run("job", *words, "--json").stdout for words in (["list"], ["status", job])]
    assert all('"KEY"' in text for text in shown)
    cluster.connect(namespace="tests")
    for noun in ("jobs", "actors", "tasks", "workers"):
        rows = getattr(state, f"list_{noun}")(detail=True)
        assert rows
        shown += [row.asdict() for row in rows]
    assert VALUE not in str([shown, client.list_jobs()])
    raylite.kill(raylite.get_actor("keeper"))


def test_no_listing_quotes_the_errors_of_a_deleted_job(start, env, capfd):
    def listing(noun):
        assert _cli.main(["list", noun, "--json", "--detail"]) == 0
        return capfd.readouterr().out

    def listings_with(text):
        nouns = "problems", "jobs", "actors", "tasks", "workers"
        return {noun for noun in nouns if text in listing(noun)}

    client = start()
    write_tree(Path(env["working_dir"]), {"fails.py": FAILS})
    job = run(client, "python fails.py; python fails.py; true", env)
    run(client, "python fails.py; true", env | {"env_vars": {"KEY": "value-kept"}})
    listings = listings_with(VALUE)
    assert listings >= {"problems", "actors", "tasks", "workers"}
    client.delete_job(job)
    assert not listings_with(VALUE)
    assert listings_with("value-kept") == listings


def test_files_stay_for_as_long_as_a_job_or_a_detached_actor_uses_them(cluster, start, env, folder):
    client = start()
    job = run(client, "python main.py keeper", env)
    twin = client.submit_job(
        entrypoint="while cat key; do sleep 0.05; done",
        runtime_env={"working_dir": env["working_dir"]},
    )
    wait_until(lambda: client.get_job_logs(twin))
    client.delete_job(job)
    cluster.connect(namespace="tests")
    keeper = raylite.get_actor("keeper")
    assert get(keeper.read.remote()) == FILE
    size = len(client.get_job_logs(twin))
    wait_until(lambda: len(client.get_job_logs(twin)) > size + len(FILE))
    client.stop_job(twin)
    wait_until(lambda: client.get_job_status(twin) == "STOPPED")
    client.delete_job(twin)

    cluster.remove_node(cluster.far)
    cluster.add_node(resources={"far": 1})  # It was not there at the deletion.
    assert get(keeper.read.remote()) == FILE
    add_far(cluster, folder)
    raylite.kill(keeper)
    wait_until(lambda: not files_with("hunter2", folder))


def test_a_machine_that_was_away_erases_when_it_is_back(cluster, start, env, folder):
    client = start()
    gone, kept = run(client, SHOW, env, **FAR), run(client, "echo kept", None, **FAR)
    cluster.remove_node(cluster.far, allow_graceful=False)
    client.delete_job(gone)
    assert files_with(VALUE, folder / "far") and files_with(FILE, folder / "far")
    add_far(cluster, folder)
    wait_until(lambda: not files_with("hunter2", folder))
    assert client.get_job_logs(kept) == "kept\n"


def test_an_ordinary_program_leaves_nothing_in_the_journal(cluster, env, folder):
    cluster.add_node(state_dir=str(folder / "state"), resources={"head": 1})
    cluster.connect()
    actor = counter("head", lifetime="detached", runtime_env=env)
    assert get(actor.step.remote()) == 1
    assert files_with(VALUE, folder / "state") and files_with(FILE, folder / "state")
    raylite.kill(actor)
    wait_until(lambda: not files_with(VALUE, folder / "state"))
    raylite.shutdown()
    wait_until(lambda: not files_with(FILE, folder / "state"))


def test_what_an_earlier_release_kept_is_erased_too(cluster, folder):
    """It left deleted records in the file, values in the records, and no manifests."""
    state_dir, logs = folder / "state", folder / "root/session_old/logs"
    cache = folder / f"root/runtime-envs-v1-{os.geteuid()}"
    state_dir.mkdir()
    shutil.copyfile(FIXTURE, state_dir / "journal.aof")
    with closing(open_journal(str(state_dir), None, "head", id, print, print)) as journal:
        row = journal.tables["submissions"][b"failed"]
        journal.set("submissions", b"failed", row | {"entrypoint": "replaced"})
    with closing(open_journal(str(state_dir), None, "head", id, print, print)) as journal:
        env = {"env_vars": {"KEY": VALUE}, "working_dir": "raylite://1/files.zip"}
        row.update(runtime_env=env, log_folder=str(logs))
        journal.set("submissions", b"failed", row)
    write_tree(logs, {"job-failed.log": VALUE})
    for key in ("package-1", f"job-{row['supervisor_job_id']}-1"):
        write_tree(cache, {f"{key}/content": FILE, f"{key}.lock": ""})
    assert files_with("replaced", state_dir)

    cluster.add_node(state_dir=str(state_dir), temp_dir=str(folder / "root"))
    wait_until(lambda: not files_with("replaced", state_dir) | files_with(VALUE, state_dir))
    with JobSubmissionClient(cluster.address) as client:
        assert VALUE not in str(client.list_jobs())
        client.stop_job("pending")
        client.delete_job("failed")
    assert not files_with("hunter2", folder)


def test_a_node_reads_manifests_of_format_1(cluster, folder):
    """They are of the journal's cluster: one for its job "failed", and one for a deleted job."""
    root, digest = folder / "root", "8a8a3c5104c90b2663f0d8d25a3a3aab"
    manifests = root / f"job-files-v1-{os.geteuid()}"
    shutil.copytree(FIXTURE.with_name("job-files-v1"), manifests)
    manifests.chmod(0o700)
    shutil.copyfile(FIXTURE, root / "journal.aof")
    session = root / "session_2026-12-25_12-10-26_401270_29571"
    gone = "logs/worker-5.out", "logs/job-gone.log", "logs/runtime_env-5ee4fca4.log"
    write_tree(session, dict.fromkeys((*gone, "job-c8a25d15.json"), VALUE))
    kept = {"logs/worker-3.out": "kept-a-while", "logs/worker-50.out": "kept-for-good"}
    write_tree(session, kept)
    for kind in ("package", "modules", "job-c8a25d15"):
        entry = {f"{kind}-{digest}/content": FILE, f"{kind}-{digest}.lock": ""}
        write_tree(root / f"runtime-envs-v1-{os.geteuid()}", entry)

    cluster.add_node(state_dir=str(root), temp_dir=str(root))
    wait_until(lambda: not files_with("hunter2", root))
    assert files_with("kept-a-while", root)
    with JobSubmissionClient(cluster.address) as client:
        client.stop_job("pending")
        client.delete_job("failed")
    assert files_with("kept-", session) == {session / "logs/worker-50.out"}
