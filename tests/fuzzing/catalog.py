"""The targets by name, and the place of the inputs that each must withstand."""

from pathlib import Path

from fuzzing import client, daemon, journals, links, values

FINDINGS = Path(__file__).resolve().parents[1] / "fixtures/fuzz"
TARGETS = {
    "daemon": daemon.Daemon,
    "client": client.Client,
    "plain": values.Plain,
    "value": values.Value,
    "array": values.ArrayHeader,
    "handshake": links.Handshake,
    "link": links.Link,
    "bulk": links.Bulk,
    "journal": journals.HeadFile,
    "tables": journals.HeadTables,
    "tune": journals.Tune,
}
