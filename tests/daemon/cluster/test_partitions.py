"""Three machines on a network that fails, and nodes that are killed or paused."""

import os
import signal

import pytest

import raylite
from raylite.exceptions import RayError
from raylite.experimental.internal_kv import _internal_kv_get as kv_get
from raylite.experimental.internal_kv import _internal_kv_put as kv_put
from support import has_exited, nodes, wait_until
from support.residents import are_numbers, call, counter, get, living_ids, numbers

LARGE = 3 << 20
SHORT_TIMEOUT_S = 3
NEVER_S = 600  # Longer than any test, so only a closed port can show a death.


class Site:
    """The nodes "head", "a" and "b", each on a machine. This program is a driver on "a"."""

    def __init__(self, cluster, network, node_timeout_s, **head_options):
        self.cluster = cluster
        self.machines, self.nodes = {}, {}
        for name in ("head", "a", "b"):
            self.machines[name] = network.add_machine()
        self.start("head", node_timeout=node_timeout_s, **head_options)
        self.start("a")
        self.start("b")
        raylite.init(self.nodes["a"].get_session_dir_path())
        self.first_ids = living_ids()

    def start(self, name, **options):
        with self.machines[name].entered():
            options = {"resources": {name: 1}, "node_ip_address": None, **options}
            self.nodes[name] = self.cluster.add_node(**options)

    def wait_for_log(self, name, text):
        wait_until(lambda: text in nodes.log_of(self.nodes[name]))


class Traffic:
    """Calls of one actor on "b", and large arrays that go there and come back."""

    def __init__(self):
        self.actor = counter("b")
        self.steps, self.arrays = [], []
        self.flow()

    def add_calls(self):
        self.steps += [self.actor.step.remote() for _ in range(200)]

    def add(self):
        self.add_calls()
        self.arrays.append(call("b", lambda array: array.copy(), raylite.put(numbers(LARGE))))

    def flow(self):
        self.add()
        self.check()

    def check(self):
        """Each call has run once, in order."""
        assert get(self.steps) == list(range(1, len(self.steps) + 1))
        assert all(are_numbers(array, LARGE) for array in get(self.arrays))


@pytest.fixture
def set_up(network, cluster):
    return lambda *arguments, **options: Site(cluster, network, *arguments, **options)


def lose_b(site, gate, attempts, fail, mend):
    """Check that all that was on "b" comes back after `fail` and `mend`. Return why it died."""
    old_id = site.nodes["b"].node_id
    actor = counter("b", 10, max_restarts=1, max_task_retries=1)
    assert get(actor.step.remote()) == 11
    old_pid = get(actor.pid.remote())
    first = call("b", numbers, LARGE)
    second = call("b", lambda array: array.copy(), first)
    raylite.wait([second], fetch_local=False)
    held = call("b", lambda: gate.hold(attempts.add()))
    gate.wait_for_arrivals()

    fail()
    wait_until(lambda: old_id not in living_ids())
    step = actor.step.remote()
    gate.open()
    assert get(call("head", lambda: "unharmed")) == "unharmed"
    mend()

    assert get([step, held]) == [11, 2]
    assert are_numbers(get(second), LARGE)
    assert living_ids() == site.first_ids - {old_id} | {site.nodes["b"].node_id}
    wait_until(lambda: has_exited(old_pid))
    return next(node["DeathReasonMessage"] for node in raylite.nodes() if not node["Alive"])


def test_a_killed_node_is_noticed_without_a_timeout(set_up, cluster, gate, attempts):
    site = set_up(NEVER_S)

    def kill():
        cluster.remove_node(site.nodes["b"], allow_graceful=False)

    assert "killed" in lose_b(site, gate, attempts, kill, lambda: site.start("b"))


@pytest.mark.parametrize("loss", ["both ways", "to the head", "from the head"])
def test_a_node_cut_off_for_long_joins_anew(set_up, network, gate, attempts, loss):
    site = set_up(SHORT_TIMEOUT_S)
    head, b = site.machines["head"], site.machines["b"]
    cut = {
        "both ways": lambda: network.cut(b),
        "to the head": lambda: head.drop(b),
        "from the head": lambda: b.drop(head),
    }
    assert "heard nothing from it for 3 s" in lose_b(site, gate, attempts, cut[loss], network.heal)
    site.wait_for_log("b", "the head has declared it dead")


def test_a_node_paused_for_long_joins_anew(set_up, gate, attempts):
    site = set_up(SHORT_TIMEOUT_S)
    pid = site.nodes["b"].pid
    pause, resume = (lambda n=n: os.kill(pid, n) for n in (signal.SIGSTOP, signal.SIGCONT))
    assert "heard nothing" in lose_b(site, gate, attempts, pause, resume)


def test_a_driver_on_a_fenced_node_is_told_why(set_up, network, gate):
    site = set_up(SHORT_TIMEOUT_S)
    actor = counter("b")
    pid = get(actor.pid.remote())
    held = call("b", gate.hold)
    gate.wait_for_arrivals()
    network.cut(site.machines["a"])
    wait_until(lambda: has_exited(pid))  # The rest of the cluster has ended its job.
    network.heal()
    with pytest.raises(RayError, match="the head has declared it dead"):
        get(held)
    wait_until(lambda: site.nodes["a"].node_id not in site.first_ids)
    raylite.init(site.nodes["a"].get_session_dir_path())
    assert get(call("b", lambda: 1)) == 1


def test_short_partitions_lose_nothing(set_up, network):
    site = set_up(NEVER_S)
    traffic, b = Traffic(), site.machines["b"]
    for _ in range(2):
        traffic.add()
        network.cut(b)
        traffic.add()
        wait_until(b.dropped_count)
        network.heal()
    traffic.check()

    network.cut(b)
    traffic.add()
    site.wait_for_log("b", "cannot be reached")  # It has given up on its connections by then.
    network.heal()
    traffic.flow()
    site.wait_for_log("b", "can be reached again")
    assert living_ids() == site.first_ids


@pytest.mark.parametrize("use_tls", [False, True], ids=["plain", "TLS"])
def test_connections_that_are_reset_lose_nothing(set_up, network, use_tls):
    site = set_up(NEVER_S, tls=use_tls)
    traffic = Traffic()
    for name in ["a", "b"] * 3:
        traffic.add()
        network.reset_connections(site.machines[name])
        traffic.flow()
    assert living_ids() == site.first_ids


@pytest.mark.parametrize("loss", ["both ways", "one way"])
def test_the_head_relays_between_nodes_that_lose_each_other(set_up, network, loss):
    site = set_up(SHORT_TIMEOUT_S)
    traffic, a, b = Traffic(), site.machines["a"], site.machines["b"]
    traffic.add_calls()
    network.cut(a, b) if loss == "both ways" else b.drop(a)
    traffic.add_calls()
    traffic.check()
    traffic.flow()
    traffic.add()
    network.heal()
    traffic.flow()
    assert living_ids() == site.first_ids


def test_a_link_that_drops_large_packets_is_named_and_bypassed(set_up, printed):
    site = set_up(NEVER_S)
    assert get(call("b", lambda: 1)) == 1
    site.machines["b"].drop(site.machines["a"], "ip length > 1000")
    assert get(call("b", lambda data: len(data), bytes(5000))) == 5000
    wait_until(lambda: "check the MTU" in printed.err + nodes.log_of(site.nodes["b"]))


def test_a_node_that_only_the_head_can_reach_is_named(set_up, network, printed):
    site = set_up(NEVER_S)
    a, b = site.machines["a"], site.machines["b"]
    a.refuse(b), b.refuse(a)
    Traffic()
    wait_until(lambda: "goes through the head" in printed.err)
    assert f"at {a.ip} cannot reach the node" in printed.err
    assert f"cannot link with {b.ip}:" in printed.err


def test_a_node_that_the_head_cannot_reach_is_refused(network, cluster):
    head, lost = network.add_machine(), network.add_machine()
    with head.entered():
        cluster.add_node(node_ip_address=None)
    for address in ("127.0.0.1", "198.51.100.7"):  # Neither leads anywhere from the head.
        with lost.entered(), pytest.raises(ConnectionError, match="--node-ip-address") as caught:
            cluster.add_node(node_ip_address=address, port=7000)
        assert f"reaches the head at {cluster.address}" in str(caught.value)
        assert f"cannot reach this node at {address}:7000" in str(caught.value)
    cluster.wait_for_nodes()


def test_a_paused_head_stops_no_work_and_blames_no_node(set_up, printed):
    site = set_up(SHORT_TIMEOUT_S)
    traffic = Traffic()
    os.kill(site.nodes["head"].pid, signal.SIGSTOP)
    needs_head = call("b", lambda: kv_put("key", b"value"))
    traffic.flow()
    wait_until(lambda: "cannot be reached" in printed.err)  # That takes longer than the timeout.
    os.kill(site.nodes["head"].pid, signal.SIGCONT)
    assert (get(needs_head), kv_get("key")) == (False, b"value")
    wait_until(lambda: "can be reached again" in printed.err)
    traffic.flow()
    assert living_ids() == site.first_ids


@pytest.mark.parametrize("fault", ["reset", "source cut off"])
def test_a_transfer_that_breaks_midway_is_finished(set_up, network, fault):
    site = set_up(SHORT_TIMEOUT_S)
    a, b, size = site.machines["a"], site.machines["b"], 32 << 20
    ref = call("b", numbers, size)
    raylite.wait([ref], fetch_local=False)
    a.drop(b, "ct bytes > 8000000")
    is_right = call("a", are_numbers, ref, size)
    wait_until(a.dropped_count)
    if fault == "reset":
        network.heal()
        network.reset_connections(a)
    else:
        network.cut(b)
        wait_until(lambda: living_ids() != site.first_ids)
        network.heal()
    assert get(is_right)


@pytest.mark.parametrize("use_tls", [False, True], ids=["plain", "TLS"])
def test_a_broken_transfer_goes_on_from_where_it_was(set_up, network, use_tls):
    site = set_up(NEVER_S, tls=use_tls)
    a, b, size = site.machines["a"], site.machines["b"], 128 << 20
    for machine in (a, b):  # What is in these buffers at a break is sent again.
        for name in ("tcp_rmem", "tcp_wmem"):
            machine.run(f"tee /proc/sys/net/ipv4/{name}", "4096 131072 1048576")
    ref = call("b", numbers, size)
    raylite.wait([ref], fetch_local=False)
    # Each connection is reset after 64 MiB, so none can carry the whole object.
    rule = f"ip saddr {b.ip} ct bytes > {64 << 20} tcp flags & rst == 0 reject with tcp reset"
    a.run("nft -f -", f"add rule inet test input {rule}")
    assert get(call("a", are_numbers, ref, size))

    def sent_bytes():
        return nodes.counts(site.nodes["b"].get_session_dir_path())["sent_bytes"]

    assert size < wait_until(lambda: (count := sent_bytes()) > size and count) < size + (30 << 20)
    assert a.received_bytes() < size + (40 << 20)
    log = nodes.log_of(site.nodes["a"])
    assert log.count("The copy goes on at byte") == 2 and "in chunks" not in log


def test_a_source_that_refused_a_connection_is_dialled_again_soon(set_up, network):
    site = set_up(NEVER_S)
    a, b = site.machines["a"], site.machines["b"]
    assert are_numbers(get(call("b", numbers, LARGE)), LARGE)
    b.refuse(a)
    assert are_numbers(get(call("b", numbers, LARGE)), LARGE)
    assert "at byte 0" in nodes.log_of(site.nodes["a"])

    def is_dialled_for_a_copy():
        assert are_numbers(get(call("b", numbers, LARGE)), LARGE)
        return b.dropped_count()

    network.heal()
    b.run("nft -f -", f"add rule inet test input ip saddr {a.ip} tcp flags syn / syn,ack counter")
    wait_until(is_dialled_for_a_copy)
