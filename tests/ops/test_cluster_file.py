"""A cluster's file is checked before anything runs."""

import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from raylite import __version__, _cli
from raylite._ops.launcher import config, scripts, wheels
from raylite._ops.launcher.host import Host
from raylite._ops.launcher.progress import Progress

ROOT = Path(__file__).resolve().parents[2]
FOR_RAY = (ROOT / "tests/fixtures/launcher/for_ray.yaml").read_text()
LEAST = "provider: {type: local, head_ip: a}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, is_for_up=True):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return config.read(str(path), None, is_for_up)

    return read


@pytest.mark.parametrize(("value", "exported"), [("", []), ("true", ["1"]), ("false", ["0"])])
def test_only_the_files_own_word_on_tls_reaches_the_hosts(read, value, exported):
    host = Host(read(f"{LEAST}raylite: {{tls: {value}}}", is_for_up=False), "a", Progress())
    with closing(host.connection):
        assert re.findall(r"RAYLITE_TLS=(\S*)", scripts.files(host, "a", False)["env"]) == exported


def test_a_file_for_ray_is_read_with_one_warning_for_each_thing_unused(read):
    cluster = read(FOR_RAY)
    assert (cluster.head, cluster.head_outside) == ("192.0.2.5", "head.example")
    assert cluster.workers == ["192.0.2.6", "board-2", "2001:db8::7"]
    signs = "13 .*upscaling_speed and idle", "30 .*autoscaling"
    assert len(cluster.warnings) == len(signs)
    assert all(map(re.search, signs, cluster.warnings)), cluster.warnings


@pytest.mark.parametrize(
    "data",
    [
        FOR_RAY.replace("\n", "\r\n").encode("utf-8-sig"),
        FOR_RAY.encode("utf-16"),
        FOR_RAY.replace("\n", "  \n"),
        f"---\n{FOR_RAY}---\n",
        json.dumps(yaml.safe_load(FOR_RAY), indent=2),
    ],
    ids=["windows", "utf-16", "trailing-spaces", "markers", "json"],
)
def test_a_file_reads_alike_however_it_was_saved(data, read):
    assert replace(read(data), warnings=[]) == replace(read(FOR_RAY), warnings=[])


def test_values_are_taken_as_written_and_anchors_work(read):
    cluster = read(
        "x-base: &base {type: local, head_ip: a}\nx-both: &both [true, 010]\ncluster_name: 1.10\n"
        "provider: {<<: *base, head_ip: b, worker_ips: [c, d]}\nauth: {ssh_user: no}\n"
        "setup_commands: [*both, null]\nhead_setup_commands: make\nmax_workers: 1"
    )
    assert (cluster.name, cluster.head, cluster.login.user) == ("1.10", "b", "no")
    assert cluster.head_role.setup_commands == ["true", "010", "make"]
    assert cluster.workers == ["c"] and "leaves out d" in cluster.warnings[0]


MISTAKES = [
    ("cluster_name: my cluster", "letters, digits"),
    ("provider:", None),
    ("  type: aws", "makes no machines"),
    ("  head_ipp: 10.0.0.5", "Did you mean 'head_ip'"),
    ("  worker_ips:", None),
    ("  - 10.0.0.5", "is the head"),
    ("  - pi@board", "as ssh_user"),
    ("  - board:22", "as ssh_port"),
    ("  - 10.0.0.256", "four numbers"),
    ("  - a, b", "as a list"),
    ("  - -v", "as in 10.0.0.5"),
    ("  - WORKER_NODE_1_HOSTNAME", "placeholder"),
    ("ssh_user: pi", "belongs under auth"),
    ("auth: {ssh_private_key: nowhere}", "has no .*nowhere"),
    ("docker: {image: rayproject/ray, container_name: c}", "does not support docker"),
    ("max_workers: MANY", "whole number"),
    ("max_workers: 2", "twice, here and on line 16"),
    ("raylite: {wheels: .}", "no wheel of raylite"),
    ("file_mounts: {/data: /no/such/folder}", "has no /no/such/folder"),
    ("cluster_synced_files: [a]", "list them in file_mounts"),
    ("setup_commands:", None),
    ("- echo a: b", "Put it in quotes"),
    ("- echo 'a", "bash cannot read"),
    ("- sudo -E ray stop", "could run Ray itself"),
    ("- cd && /opt/conda/bin/ray stop", "Write plain `ray stop`"),
    ("head_start_ray_commands:", None),
    ("- |", "backslash here is followed by spaces"),
    ("  ray start \\ ", None),
    ("    --head", None),
]


def test_all_mistakes_are_told_at_once_with_their_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cluster.yaml").write_text("\n".join(line for line, _ in MISTAKES))
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["up", "cluster.yaml", "--check"])
    told = re.findall(r"^  Line (\d+): (.*)", capsys.readouterr().err, re.MULTILINE)
    expected = [(number, sign) for number, (_, sign) in enumerate(MISTAKES, 1) if sign]
    assert [int(number) for number, _ in told] == [number for number, _ in expected], told
    for (_, text), (_, sign) in zip(told, expected, strict=True):
        assert re.search(sign, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing", "is empty"),
        ("- a", "Line 1: the file must be a mapping"),
        (FOR_RAY.encode("utf-16-le"), "cluster.yaml is not UTF-8"),
        (FOR_RAY.replace("user: ", "user:\xa0"), "Line 10 .* NO-BREAK SPACE"),
        (f"{LEAST}auth: {{ssh_user: \u201cpi\u201d}}", "Line 2 .* QUOTATION MARK"),
        ("auth: {}", "There is no provider"),
        ("provider:\n\ttype: local", "Line 2 .* not tabs"),
        (f"{LEAST}setup_commands: ['a\n\nauth: {{}}", "from line 2 on"),
        (f"{LEAST}---\n{LEAST}", "Line 3: A second document"),
        (f"{LEAST}setup_commands: &a [*a]", "Line 2: .* holds itself"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    "command",
    [
        "X=1 nohup ray start --head --num-cpus=$(($(nproc) - 1)) >log 2>&1 &",
        """ray start --head --resources='{"a": 1}' $MORE # and not sudo ray stop""",
        "if true; then\n  ray start \\\n --head --num-gpus `count | wc -l`\nfi",
        "echo ray start --what; sudo apt-get install xray && cat <<E\nit's\nE\n",
    ],
)
def test_sound_shell_is_let_through(command, read):
    cluster = read(f"{LEAST}head_start_ray_commands: [{json.dumps(command)}]")
    assert cluster.head_role.start_commands == [command.strip()] and not cluster.warnings


def test_flags_that_the_hosts_drop_are_warned_of_once(read):
    start = "[ray stop, ray start --block]"
    cluster = read(f"{LEAST}head_start_ray_commands: {start}\nworker_start_ray_commands: {start}")
    assert len(cluster.warnings) == 1 and "ignores --block" in cluster.warnings[0]


def test_down_does_not_need_the_files_that_up_sends(read):
    text = f"{LEAST}file_mounts: {{a: gone}}\nraylite: {{wheels: gone}}"
    assert read(text, is_for_up=False).head == "a"


def test_the_example_is_sound_and_the_manual_names_every_key(capsys):
    assert _cli.main(["up", "--check", str(ROOT / "examples/cluster.yaml")]) == 0
    said = capsys.readouterr()
    assert "192.0.2.7" in said.out and not said.err
    manual = (ROOT / "docs/launcher.md").read_text()
    assert [key for key in config._PLACES if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("platforms", "chosen"),
    [
        (["manylinux_2_28_aarch64", "manylinux2014_aarch64"], [1, 5, 6]),
        (["manylinux_2_17_aarch64"], [0, 5]),
        (["linux_armv7l"], [3, 5]),
        (["musllinux_1_2_aarch64"], []),
    ],
)
def test_each_host_gets_the_best_wheel_of_this_version(platforms, chosen, tmp_path):
    version = __version__.partition("+")[0]
    names = [
        f"raylite-{version}-cp311-cp311-manylinux2014_aarch64.manylinux_2_17_aarch64.whl",
        f"raylite-{version}-cp311-cp311-manylinux_2_28_aarch64.whl",
        f"raylite-{version}+debug-cp311-cp311-linux_armv7l.whl",
        f"raylite-{version}-cp311-cp311-linux_armv7l.whl",
        "raylite-0.0.1-cp311-cp311-musllinux_1_2_aarch64.whl",
        "cloudpickle-3.1-py2.py3-none-any.whl",
        "numpy-2.0-1-cp311-cp311-manylinux_2_28_aarch64.whl",
    ]
    for name in names:
        (tmp_path / name).touch()
    tags = [*(f"cp311-cp311-{platform}" for platform in platforms), "py3-none-any"]
    assert wheels.choose(str(tmp_path), tags) == [names[index] for index in chosen]
