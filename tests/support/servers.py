"""A real Redis server, and ports for servers that a test restarts."""

import os
import random
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

PASSWORD = "secret/@"
LOGIN = ":secret%2F%40@"


def steady_port():
    """A free port below those that the kernel hands out, so it stays free during a restart."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Redis:
    """A Redis server with a password and no persistence. Skips the test if none is installed."""

    def __init__(self, folder, *options, use_tls=False, ip="127.0.0.1"):
        if not shutil.which("redis-server"):
            pytest.skip("needs redis-server")
        self.port = str(steady_port())
        self.url = f"redis://{LOGIN}{ip}:{self.port}"
        self._options = ["--dir", folder, "--requirepass", PASSWORD, "--port", self.port]
        if use_tls:
            pem = _make_certificate(folder / "redis.pem")
            self.url = f"rediss://{LOGIN}127.0.0.1:{self.port}?ssl_ca_certs={pem}"
            self._options[-2:] = ["--port", "0", "--tls-port", self.port]
            self._options += ["--tls-cert-file", pem, "--tls-key-file", pem]
            self._options += ["--tls-ca-cert-file", pem, "--tls-auth-clients", "no"]
        self._options += ["--bind", ip, *options]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        command = ["redis-server", "--save", "", *self._options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert any(b"Ready to accept" in line for line in self.process.stdout)

    def kill(self):
        with self.process:
            self.process.kill()

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        yield
        self.process.send_signal(signal.SIGCONT)

    def cli(self, *words, **options):
        command = ["redis-cli", "-p", self.port, "-a", PASSWORD, *words]
        return subprocess.run(command, check=True, capture_output=True, **options).stdout


def _make_certificate(path):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    )
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path
