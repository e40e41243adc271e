"""Every route by which values pile up in a daemon. Each function checks that they read back right.

    python -m support.value_routes ROUTE VALUE_BYTES COUNT STORE_BYTES [CGROUP]

runs one on a cluster of its own, and prints by how many bytes a daemon grew at most. The second
node of a remote route goes in the cgroup, if one is given, which stands for its own machine.
"""

import sys
import time
from pathlib import Path

import psutil

import raylite as ray
from raylite.cluster_utils import Cluster

_READ_BYTES = 4 << 20


def value(number, size):
    return number.to_bytes(8, "little") * (size // 8)


def check(refs, size, expected=value):
    step = min(max(_READ_BYTES // size, 1), 2000)
    for start in range(0, len(refs), step):
        found = ray.get(refs[start : start + step])
        assert found == [expected(start + index, size) for index in range(len(found))]


def puts(size, count):
    check([ray.put(value(number, size)) for number in range(count)], size)


def results(size, count):
    make = ray.remote(value)
    check([make.remote(number, size) for number in range(count)], size)


def arguments(size, count):
    @ray.remote(num_cpus=1)
    class Sink:
        def warm_up(self):
            time.sleep(2)

        def write(self, data):
            return data == value(number := int.from_bytes(data[:8], "little"), size) and number

    sink = Sink.remote()
    sink.warm_up.remote()
    refs = [sink.write.remote(value(number, size)) for number in range(count)]
    check(refs, size, lambda number, _: number)


def items(size, count):
    stream = ray.remote(lambda: (yield from (value(each, size) for each in range(count)))).remote()
    ray.get(stream.completed())
    for number, ref in enumerate(stream):
        assert ray.get(ref) == value(number, size)
    assert number == count - 1


def errors(size, count):
    def fail(number):
        raise KeyError(Payload(value(number, size)))

    failing = ray.remote(fail)
    refs = [failing.remote(number) for number in range(count)]
    for number, ref in enumerate(refs):
        try:
            ray.get(ref)
        except KeyError as error:
            assert error.args[0].data == value(number, size)
        else:
            raise AssertionError("the task did not fail")


def boxes(size, count):
    """Tasks put the values, and return lists of refs."""
    step = 1000

    @ray.remote
    def make(start):
        return [ray.put(value(each, size)) for each in range(start, min(start + step, count))]

    check([ref for start in range(0, count, step) for ref in ray.get(make.remote(start))], size)


def reads(size, count):
    """One task reads all that the driver has put, through refs in a list."""
    refs = [ray.put(value(number, size)) for number in range(count)]
    step = 20_000

    def read(start, part):
        check(part, size, lambda index, size: value(start + index, size))

    reader = ray.remote(read)
    for start in range(0, count, step):
        ray.get(reader.remote(start, refs[start : start + step]))


class Payload:
    def __init__(self, data):
        self.data = data


LOCAL = {each.__name__: each for each in (puts, results, arguments, items, errors)}
_REMOTE = results, arguments, items, boxes, reads
ROUTES = LOCAL | {f"remote-{each.__name__}": each for each in _REMOTE}


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def run(route, size, count, store_bytes, cgroup=None):
    is_remote = route not in LOCAL
    options = {"num_cpus": 2, "object_store_memory": store_bytes}
    cluster = Cluster(True, head_node_args={**options, "num_cpus": 0} if is_remote else options)
    try:
        nodes = [cluster.head_node] + ([cluster.add_node(**options)] if is_remote else [])
        for node in nodes[1:] if cgroup else ():
            for process in (daemon := psutil.Process(node.pid)), *daemon.children(recursive=True):
                Path(cgroup, "cgroup.procs").write_text(str(process.pid))
        ray.init(address=cluster.address)
        before = [peak_bytes(node.pid) for node in nodes]
        ROUTES[route](size, count)
        return max(peak_bytes(node.pid) - was for node, was in zip(nodes, before, strict=True))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    print(run(sys.argv[1], *map(int, sys.argv[2:5]), *sys.argv[5:]))
