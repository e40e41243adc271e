"""With no folder chosen, a head's token and journal outlive the temp folder."""

import shutil
from pathlib import Path

import pytest

import raylite as ray
from raylite.experimental.internal_kv import _internal_kv_get as kv_get
from raylite.experimental.internal_kv import _internal_kv_put as kv_put
from support import wait_until
from support.servers import steady_port


@pytest.fixture
def pc(machine, folder):
    (folder / "home").mkdir()
    unset = dict.fromkeys(("RAYLITE_TMPDIR", "RAY_TMPDIR", "XDG_STATE_HOME"), "")
    return machine("tmp", TMPDIR=folder / "tmp", HOME=folder / "home", **unset)


def reboot(pc):
    ray.shutdown()
    pc.run("stop", "--force")
    shutil.rmtree(pc.root)


def test_a_board_rejoins_a_head_that_has_rebooted(pc, machine, folder):
    port = f"--port={steady_port()}"
    head = pc.start_head(port)
    token_file = folder / "home/.local/state/raylite/cluster_token"
    assert f"is in {token_file};" in head.output and "(raylite)" not in head.output
    board = machine("board", RAYLITE_TOKEN=token_file.read_text()).join(head.address)
    board_id = ray.init(str(board.session))["node_id"]
    kv_put("key", b"value")

    reboot(pc)
    ray.init(str(pc.start_head(port).session))
    assert kv_get("key") == b"value"
    wait_until(lambda: any(row["Alive"] and row["NodeID"] == board_id for row in ray.nodes()))
    pc.join(head.address)  # It finds the token by itself.


def test_a_head_takes_over_what_the_temp_folder_has(pc, folder):
    port = steady_port()
    journal = pc.root / f"head-{port}/journal.aof"
    pc.root.mkdir(0o700)
    journal.parent.mkdir(0o700)
    stored = (Path(__file__).parents[2] / "fixtures/journal-v1.aof").read_bytes()
    for path, data in ((journal, stored), (pc.token_file, b"the token of the boards\n")):
        path.touch(0o600)
        path.write_bytes(data)
    pc.start_head(f"--port={port}")
    assert not journal.exists() and not pc.token_file.exists()

    reboot(pc)
    head = pc.start_head(f"--port={port}")
    state = folder / "home/.local/state/raylite"
    assert (state / "cluster_token").read_text() == "the token of the boards\n"
    ray.init(str(head.session))
    assert kv_get("plain") == b"1"
