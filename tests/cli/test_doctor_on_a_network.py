"""The doctor finds the one direction that a firewall closes."""

import json

from raylite._cli import main
from support import PATIENCE_S


def test_a_node_that_cannot_reach_another_is_named_with_the_port(network, cluster, capsys):
    machines, nodes = [network.add_machine() for _ in range(3)], []
    for machine in machines:
        with machine.entered():
            nodes.append(cluster.add_node(node_ip_address=None))
    machines[2].refuse(machines[1])

    address = nodes[0].get_session_dir_path()
    assert main(["doctor", address, "--json", f"--timeout={PATIENCE_S}"]) == 0
    findings = json.loads(capsys.readouterr().out)["findings"]
    reach = [row for row in findings if row["check"] == "reach"]
    assert [row["level"] for row in reach] == ["ok", "warning", "ok"]
    assert f"at {machines[2].ip}:" in reach[1]["message"]
    assert f"to {machines[1].ip} in the firewall" in reach[1]["remedy"]
