"""Drivers that run as processes of their own."""

import subprocess
import sys

from support.waiting import PATIENCE_S, wait_until


class Script:
    """Python, in a process group of its own as under a shell. Its output goes to files."""

    def __init__(self, arguments, folder, **popen_options):
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                **{"cwd": folder, "stdin": subprocess.PIPE, **popen_options},
            )
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def wait_for(self, prefix):
        """Wait for a line of stdout that starts with `prefix`, and return the rest of it."""

        def find():
            has_ended = self.process.poll() is not None
            lines = [line for line in self.stdout.split("\n")[:-1] if line.startswith(prefix)]
            assert lines or not has_ended, f"It never said {prefix!r}:\n{self.stdout}{self.stderr}"
            return lines

        return wait_until(find)[0].removeprefix(prefix).strip()

    def resume(self):
        """Make the script's `input()` return."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def finish(self, code=0):
        """Wait for the script to end with this exit code."""
        try:
            self.process.wait(2 * PATIENCE_S)
        finally:
            self.close()
        assert self.process.returncode == code, self.stdout + self.stderr
        return self

    def close(self):
        self.process.kill()
        self.process.wait()
        if self.process.stdin is not None:
            self.process.stdin.close()
