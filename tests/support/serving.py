"""HTTP clients for tests of Serve. They talk only to a port of loopback that the test chose."""

import json
import socket
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

from support.waiting import PATIENCE_S


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict

    def json(self):
        assert self.status == 200, self
        return json.loads(self.text)


class Client:
    def __init__(self, port=None):
        self.port = port or free_port()

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)

    def __call__(self, path="/", body=None, connection=None, **headers):
        if connection is None:
            with closing(self.connect()) as connection:
                return self(path, body, connection, **headers)
        if isinstance(body, dict):
            body, headers["content-type"] = json.dumps(body), "application/json"
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return Answer(response.status, text, {k.lower(): v for k, v in response.getheaders()})

    def begin(self, path="/"):
        """Send a request, and return its connection."""
        connection = self.connect()
        connection.request("GET", path)
        return connection

    def ask_again(self, connection, path="/"):
        """Return the text of a 200, else the status or the error. Nothing is sent twice."""
        try:
            answer = self(path, connection=connection)
        except (OSError, HTTPException) as error:
            connection.close()
            return type(error)
        return answer.text if answer.status == 200 else answer.status

    @contextmanager
    def traffic(self, path="/", clients=3):
        """Yield the counts of the outcomes of requests on connections that are kept alive."""
        connections = [self.connect() for _ in range(clients)]
        try:
            with repeating(*(lambda c=c: self.ask_again(c, path) for c in connections)) as counts:
                yield counts
        finally:
            for connection in connections:
                connection.close()


@contextmanager
def repeating(*functions):
    """Call each function over and over on a thread. Yield the counts of results and errors."""
    counts, lock, done = Counter(), threading.Lock(), threading.Event()

    def repeat(function):
        while not done.wait(0.001):
            try:
                outcome = function()
            except Exception as error:
                outcome = type(error)
            with lock:
                counts[outcome] += 1

    threads = [threading.Thread(target=repeat, args=(each,)) for each in functions]
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        done.set()
        for thread in threads:
            thread.join()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
