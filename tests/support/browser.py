"""Headless Chromium, driven through its DevTools pipe. That needs no driver, library or port."""

import base64
import json
import os
import select
import shutil
import subprocess
import time

import pytest

from raylite._base.exits import kill_group
from support.waiting import PATIENCE_S, wait_until

_FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-breakpad --disable-dev-shm-usage
    --no-proxy-server --hide-scrollbars --remote-debugging-pipe
"""
_REST_S = 0.04  # Between two reads of the page, since each costs CPU.
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


class Browser:
    def __init__(self, folder):
        names = "chromium-headless-shell", "chromium", "chromium-browser"
        program = next(filter(None, map(shutil.which, names)), None)
        if program is None:
            pytest.skip("This needs Debian's package chromium-headless-shell, or chromium.")
        self.complaints = []  # Exceptions, and errors on the console.
        self.requested = []
        self._count, self._unread, self._session = 0, b"", None
        flags = [*_FLAGS.split(), _ONLY_LOOPBACK, f"--user-data-dir={folder}"]
        self._process = subprocess.Popen(
            # Chromium reads commands from descriptor 3, and answers on 4.
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *flags]
            + ["--no-sandbox"] * (os.geteuid() == 0),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        try:
            page = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", **page, flatten=True)["sessionId"]
            for domain in ("Runtime", "Log", "Network"):
                self.call(f"{domain}.enable")
            self.look(1280, 900)
        except BaseException:
            self.close()
            raise

    def call(self, method, **params):
        self._count += 1
        session = {} if self._session is None else {"sessionId": self._session}
        command = {"id": self._count, "method": method, "params": params, **session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self._count:
            self._note(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    def open(self, url):
        assert "errorText" not in self.call("Page.navigate", url=url)

    def look(self, width, height, is_dark=False, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", **size, mobile=False)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if is_dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])

    def run(self, script):
        result = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def text(self, selector="main:not([aria-busy])"):
        return self.run(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def wait_for(self, *texts, selector="main:not([aria-busy])"):
        """Return the element's text, once that contains all of `texts`."""

        def find():
            shown = self.text(selector)
            return (all(text in shown for text in texts) and shown) or time.sleep(_REST_S)

        try:
            return wait_until(find)
        except AssertionError:
            raise AssertionError(
                f"No {texts} in:\n{self.text('body')}\n{self.complaints}"
            ) from None

    def click(self, selector, text=""):
        """Wait for an element that matches `selector` and contains `text`, and click the first."""
        wait_until(
            lambda: self.run(
                f"""[...document.querySelectorAll({json.dumps(selector)})]
                .filter((e) => e.innerText.includes({json.dumps(text)}) &&
                    !e.closest('[aria-busy]'))
                .slice(0, 1).map((e) => e.click()).length"""
            )
        )
        self.run("new Promise((resolve) => setTimeout(resolve))")  # Links act asynchronously.

    def type(self, text):
        self.run("document.querySelector('main input').focus(); document.execCommand('selectAll')")
        self.call("Input.insertText", text=text)

    def press_at(self, x, y):
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def close(self):
        kill_group(self._process.pid)
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE_S)[0], "Chromium hangs."
            data = self._process.stdout.read(1 << 20)
            assert data, "Chromium has ended."
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _note(self, event, details):
        if event == "Network.requestWillBeSent":
            self.requested.append(details["request"]["url"])
        elif event in ("Runtime.exceptionThrown", "Runtime.consoleAPICalled"):
            self.complaints.append(str(details))
        elif event == "Log.entryAdded" and details["entry"]["source"] != "network":
            self.complaints.append(details["entry"]["text"])
