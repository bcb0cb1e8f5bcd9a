"""Headless Chromium, driven over WebDriver."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from support.operating import SECONDS, until

_FLAGS = [
    "--headless",
    "--window-size=1200,900",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

TAB, ENTER, END = "\ue004", "\ue007", "\ue010"


class Browser:
    def __init__(self, port, binary):
        self._port, self._session = port, "/session"
        options = {"binary": binary, "args": _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0)}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
        self._session += "/" + self.call("POST", "", capabilities={"alwaysMatch": wanted})["sessionId"]

    def call(self, method, path, **body):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=SECONDS)) as connection:
            connection.request(method, self._session + path, json.dumps(body) if method == "POST" else None)
            response = connection.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def devtools(self, command, **params):
        return self.call("POST", "/goog/cdp/execute", cmd=command, params=params)

    def hasten_timers(self, factor):
        """In the pages that are opened from now on."""
        source = f"const slowly = setTimeout; window.setTimeout = (run, delay) => slowly(run, delay / {factor})"
        self.devtools("Page.addScriptToEvaluateOnNewDocument", source=source)

    def resize(self, width, height):
        """A window cannot be as narrow as a phone."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **size)

    def await_frame(self):
        self.call("POST", "/execute/async", script="requestAnimationFrame(arguments[0])", args=[])

    def open(self, url):
        self.call("POST", "/url", url=url)

    def evaluate(self, script, *args):
        return self.call("POST", "/execute/sync", script=script, args=args)

    def texts(self, selector):
        """Of the matching elements that are shown."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.getClientRects().length)"
        return self.evaluate(script + ".map(e => e.textContent)", selector)

    def expect(self, selector, text):
        try:
            until(lambda: text in " ".join(self.texts(selector)))
        except AssertionError:
            pytest.fail(f"{selector} has {self.texts(selector)}, and not {text!r}")

    def click(self, selector):
        self.call("POST", f"/element/{self._find(selector)}/click")

    def type(self, selector, text):
        self.call("POST", f"/element/{self._find(selector)}/value", text=text)

    def press(self, key):
        strokes = [{"type": "keyDown", "value": key}, {"type": "keyUp", "value": key}]
        self.call("POST", "/actions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def errors(self):
        """Since the last call."""
        return [entry["message"] for entry in self.call("POST", "/se/log", type="browser")]

    def _find(self, selector):
        [element] = self.call("POST", "/element", using="css selector", value=selector).values()
        return element


@contextmanager
def chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH (Debian: apt-get install chromium chromium-driver)")
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            port = next(found for line in process.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            browser = Browser(int(port[1]), binary)
            yield browser
            browser.call("DELETE", "")
        finally:
            os.killpg(process.pid, signal.SIGKILL)
