"""A driver on a laptop that can reach only the head, which relays for it."""

import os
import resource
import signal

import pytest

import raylite
from support import has_exited, wait_until
from support.residents import call, get

START = """
import sys
from support.residents import *

ray.init(sys.argv[1])
LARGE = 3 << 20
actor = counter("node")
print("actor", get(actor.pid.remote()))
steps = []

def work():
    steps.extend(actor.step.remote() for _ in range(200))
    for place in ("node", "head"):
        copy = call(place, lambda array: array.copy(), ray.put(numbers(LARGE)))
        assert are_numbers(get(copy), LARGE)
    assert get(steps) == list(range(1, len(steps) + 1))
"""


class Office:
    def __init__(self, network, cluster, start_script, folder):
        self.head, self.node, self.laptop = (network.add_machine() for _ in range(3))
        network.cut(self.laptop, self.node)
        self.laptop.drop(self.head, "tcp flags syn / syn,ack")
        self._cluster, self._start_script = cluster, start_script
        self.start_head()
        with self.node.entered():
            cluster.add_node(node_ip_address=None, resources={"node": 1})
        self._environment = {
            **os.environ,
            "RAYLITE_TMPDIR": str(folder / "laptop"),
            "RAYLITE_TOKEN_FILE": str(next(folder.rglob("cluster_token"))),
        }

    def start_head(self):
        with self.head.entered():
            self._cluster.add_node(
                node_ip_address=None, port=7000, node_timeout=600, resources={"head": 1}
            )

    def start_driver(self, source):
        with self.laptop.entered():
            address = f"ray://{self._cluster.address}"
            return self._start_script(START + source, address, env=self._environment)


@pytest.fixture
def office(network, cluster, start_script, folder):
    return Office(network, cluster, start_script, folder)


def test_it_uses_the_whole_cluster(office):
    driver = office.start_driver("""
work()
get(call("node", lambda: print("hello from afar")))
(inner,) = get(call("node", lambda: [ray.put(numbers(LARGE))]))
assert are_numbers(get(inner), LARGE)
assert get(call("node", lambda refs: are_numbers(get(refs[0]), LARGE), [ray.put(numbers(LARGE))]))
assert len(living_ids()) == 2
""").finish()
    assert f"ip={office.node.ip}) hello from afar" in driver.stdout
    assert driver.stderr == ""


def test_it_rides_out_a_partition_and_a_restart_of_the_head(office, network, cluster):
    driver = office.start_driver("""
for fault in ("partition", "restart"):
    print("ready for", fault)
    input()
    work()
""")
    driver.wait_for("ready for partition")
    network.cut(office.laptop, office.head)
    driver.resume()
    wait_until(lambda: "cannot be reached" in driver.stderr)
    network.heal()
    network.cut(office.laptop, office.node)

    driver.wait_for("ready for restart")
    cluster.remove_node(cluster.head_node, allow_graceful=False)
    driver.resume()
    office.start_head()
    driver.finish()


def test_a_slow_link_carries_each_byte_once(office, network):
    size = 1 << 20
    network.throttle(office.laptop, size // 3)
    office.start_driver(f"""
assert are_numbers(get(call("node", numbers, {size})), {size})
assert get(actor.step.remote()) == 1
""").finish()
    assert size < office.laptop.received_bytes() < 1.5 * size


def test_its_job_ends_when_it_is_killed_with_its_daemon(office, cluster):
    driver = office.start_driver("""
kept = call("node", numbers, LARGE)
ray.wait([kept], fetch_local=False)
print("daemon", ray._client.runtime.current.daemon_pid)
input()
""")
    os.kill(int(driver.wait_for("daemon")), signal.SIGKILL)
    actor_pid = int(driver.wait_for("actor"))
    driver.close()
    wait_until(lambda: has_exited(actor_pid))
    raylite.init(cluster.address)
    assert get(call("node", lambda: 1)) == 1


def test_workers_import_from_their_own_node_s_pythonpath(cluster, start_python, tmp_path):
    """The driver's folders may not exist there."""
    (tmp_path / "only_there.py").write_text("VALUE = 7")
    cluster.add_node(num_cpus=0)
    cluster.connect()
    flags = "--address", cluster.address, "--node-ip-address", "127.0.0.1", "--num-cpus", "1"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    node = start_python("-m", "raylite.start", *flags, "--block", env=environment)
    node.wait_for("The node")
    try:
        assert get(raylite.remote(lambda: __import__("only_there").VALUE).remote()) == 7
    finally:
        node.process.terminate()
        node.finish()


KEEPER = """
import pathlib, support

@ray.remote(resources={"node": 0.01}, lifetime="detached", name="keeper", namespace="kept")
class Keeper:
    def __init__(self):
        self.kept = []

    def keep(self, value):
        self.kept.append(value)

    def hold(self, folder, *_):
        return support.Gate(pathlib.Path(folder)).hold("late")

    def read(self):
        return [ray.get(each[0]) if isinstance(each, list) else each for each in self.kept]

keeper = Keeper.remote()
"""


def read_keeper(cluster):
    raylite.init(cluster.address)
    keeper = raylite.get_actor("keeper", "kept")
    try:
        return get(keeper.read.remote())
    finally:
        raylite.kill(keeper)


def test_its_objects_move_to_the_head_however_long_that_takes(office, network, cluster):
    size = 3 << 20
    network.throttle(office.head, size // 8)
    driver = office.start_driver(KEEPER + f"get(keeper.keep.remote([ray.put(bytes({size}))]))")
    assert "take over 1 of this program's objects (3.0 MiB)" in driver.finish().stderr
    assert read_keeper(cluster) == [bytes(size)]


def test_it_fails_if_its_objects_cannot_move(office, network, cluster):
    network.throttle(office.head, 100_000)
    driver = office.start_driver(f"""{KEEPER}
get(keeper.keep.remote([ray.put(bytes(30 << 20))]))
print("daemon", ray._client.runtime.current.daemon_pid)
""")
    wait_until(lambda: "Waiting for the cluster" in driver.stderr)
    os.kill(int(driver.wait_for("daemon")), signal.SIGTERM)
    said = driver.finish(1).stderr
    assert "has not taken over 1 of this program's objects" in said and "SIGTERM" in said
    with pytest.raises(raylite.exceptions.OwnerDiedError):
        read_keeper(cluster)


def test_its_last_calls_run_after_it_has_gone(office, cluster, gate):
    driver = office.start_driver(f"""{KEEPER}
keeper.hold.remote({str(gate.opened.parent)!r}, [keeper])
keeper.keep.remote("small")
keeper.keep.remote(bytes(200_000))
keeper.keep.remote([ray.put(bytes(300_000))])
""")
    driver.finish()
    gate.open()
    assert read_keeper(cluster) == ["small", bytes(200_000), bytes(300_000)]


def test_it_waits_for_a_result_that_another_holds(office, cluster, gate):
    driver = office.start_driver(f"""{KEEPER}
get(keeper.keep.remote(1))
keeper.keep.remote([keeper.hold.remote({str(gate.opened.parent)!r})])
""")
    wait_until(lambda: "its calls of Keeper.hold()" in driver.stderr)
    gate.open()
    driver.finish()
    assert read_keeper(cluster) == [1, "late"]


def test_the_last_output_crosses_a_slow_link(office, network):
    network.throttle(office.laptop, 100_000)
    driver = office.start_driver("""
import os, support

@ray.remote(resources={"node": 0.01})
def talk(mark):
    print("\\n".join(f"{number} {'x' * 95}" for number in range(5000)))
    open(mark, "w").close()

talk.remote(__file__ + ".said")
support.wait_until(lambda: os.path.exists(__file__ + ".said"))
""")
    assert driver.finish().stdout.count("x" * 95) == 5000


def test_it_does_not_wait_for_a_lost_head_to_end_its_own_workers(office, cluster):
    driver = office.start_driver("""
holder = ray.remote(type("Holder", (), {"keep": lambda self, refs: vars(self).update(refs=refs)}))
holder = holder.options(resources={"head": 0.01}).remote()
get(holder.keep.remote([ray.put(1)]))
print("ready")
input()
""")
    driver.wait_for("ready")
    cluster.remove_node(cluster.head_node, allow_graceful=False)
    driver.resume()
    assert "The head does not answer" in driver.finish().stderr
    cluster.shutdown()


def test_it_says_that_its_end_waits_for_the_journal(office, cluster):
    driver = office.start_driver(f"""{KEEPER}
get(keeper.keep.remote([ray.put("kept")]))
print("ready")
input()
""")
    driver.wait_for("ready")
    limit = resource.prlimit(cluster.head_node.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(cluster.head_node.pid, resource.RLIMIT_FSIZE, (1, limit[1]))
    driver.resume()
    wait_until(lambda: "Cannot write the journal" in driver.stderr)
    resource.prlimit(cluster.head_node.pid, resource.RLIMIT_FSIZE, limit)
    driver.finish()
    assert read_keeper(cluster) == ["kept"]
