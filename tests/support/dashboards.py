"""Talks to a dashboard as Prometheus or curl would."""

import json
import re
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil

from support.waiting import PATIENCE_S


class Dashboard(NamedTuple):
    link: str
    port: int
    token: str

    @classmethod
    def named_in(cls, text):
        """Return the dashboard whose link `text` prints, with the token or the token's file."""
        pattern = r"(http://127\.0\.0\.1:(\d+)/)(?:#token=(\w+)| \(log in with the token in (.*)\))"
        match = re.search(pattern, text)
        assert match, text
        token = match[3] or Path(match[4]).read_text().strip()
        return cls(f"{match[1]}#token={token}", int(match[2]), token)

    def request(self, path, method="GET", **headers):
        """Return the status, headers and text. The token is sent unless Authorization is given."""
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)) as connection:
            connection.request(method, path, headers={k: v for k, v in headers.items() if v})
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode()

    def get(self, path):
        status, _, text = self.request(f"/api/{path}")
        assert status == 200, text
        return json.loads(text)

    def scrape(self):
        """Map `name{key=value,...}` to its value."""
        from prometheus_client.parser import text_string_to_metric_families

        status, _, text = self.request("/metrics")
        assert status == 200, text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        found = {
            s.name + "{" + ",".join(map("=".join, sorted(s.labels.items()))) + "}": s.value
            for s in samples
        }
        assert len(found) == len(samples), "A series is repeated."
        return found

    def find_pid(self):
        """Return the server's pid, which is looked for among this process's descendants."""
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(each.laddr.port == self.port for each in process.net_connections()):
                    return process.pid
        raise AssertionError(f"No process listens on port {self.port}.")
