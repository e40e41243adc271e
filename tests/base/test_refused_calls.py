"""A failed system call reaches the user with its name, arguments, errno and a remedy."""

import errno
import os
import re

import pytest

from raylite._base.calls import call
from raylite._base.limits import describe_failure
from support import wait_until
from support.seccomp import refusing

REMEDY = r"\. Check that a seccomp filter"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("mkdir", r"(mkdir|makedirs)\('/.*', 448\)"),
        ("socketpair", r"socketpair\(AF_UNIX, SOCK_SEQPACKET\)"),
        ("sendmsg", r"sendmsg\(\d+, \[<\d+ bytes>\], \[\], MSG_NOSIGNAL\)"),
        ("ftruncate", r"ftruncate\(\d+, 1\)"),
        ("epoll_create1", r"epoll_create1\(EPOLL_CLOEXEC\)"),
        ("epoll_ctl", r"epoll_ctl\(fd=\d+, readable=True, writable=False\)"),
        ("epoll_wait", r"epoll_wait\(\d+ descriptors\)"),
        ("eventfd2", r"eventfd\(0, \d+\)"),
        ("memfd_create", r"memfd_create\('raylite-store'\)"),
        ("bind", r"bind\(\d+, '/.*/socket'\)"),
    ],
)
def test_init_raises_with_the_call(name, shown, run_script):
    source = """
        try:
            ray.init(num_cpus=1)
        except ray.exceptions.RayError as error:
            print(error)
    """
    text = run_script(source, preexec_fn=refusing(name)).stdout
    assert re.search(rf"EPERM \(Operation not permitted in ({shown})\).*{REMEDY}", text), text


@pytest.mark.parametrize(
    ("name", "action", "shown"),
    [
        ("pwrite64", "spill an object", r"pwrite\(\d+, <\d+ bytes>, 0\)"),
        ("unlink", "remove a spilled object", r"unlink\('/.*/spill/\d+'\)"),
    ],
)
def test_a_failure_that_the_node_works_around_is_printed(name, action, shown, start_script):
    source = """
        ray.init(num_cpus=1, object_store_memory=3 << 20)
        refs = [ray.put(bytes([n]) * (2 << 20)) for n in range(3)]
        assert [ray.get(ref)[0] for ref in refs] == [0, 1, 2]
        del refs
        input()
    """
    refuse = refusing(name, errno.EIO)
    script = start_script(source, preexec_fn=refuse)
    wait_until(lambda: script.stderr.endswith("\n"))
    script.resume()
    pattern = rf"Could not {action} on the node .*: EIO \(.* in {shown}\).* failing disk"
    assert len(re.findall(pattern, script.finish().stderr)) == 1, script.stderr


def test_any_other_call_is_quoted_and_data_is_never_shown():
    with pytest.raises(OSError) as quoted:
        os.fsync(1_000_000)
    with pytest.raises(OSError) as named:
        call(os.write, 1_000_000, b"secret")
    for caught, shown in (quoted, "`os.fsync(1_000_000)`"), (named, "write(1000000, <6 bytes>)"):
        text = describe_failure("go", caught.value)
        assert text.startswith(f"Could not go: EBADF (Bad file descriptor in {shown}). The call's")
