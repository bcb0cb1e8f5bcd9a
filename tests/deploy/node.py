"""A Node that reports to the real node controller, and can be cut off or lost."""

import signal
import time
from datetime import UTC, datetime
from threading import Event

from relay import Relay

_REPORT_SECONDS = 3


class Node:
    def __init__(self, plane, name):
        self.name, self.containers = name, []
        self.api_link, self.service_link = Event(), Event()
        self.api = Relay(("127.0.0.1", 0), lambda: (plane.address, self.api_link))
        self.has_kubelet = True
        self._plane, self._due = plane, 0
        plane.request("POST", "/api/v1/nodes", {"metadata": {"name": name}})
        self.bring_back()

    @property
    def is_reachable(self):
        return self.has_kubelet and self.api_link.is_set()

    def report(self):
        if self.is_reachable and time.monotonic() >= self._due:
            self._due = time.monotonic() + _REPORT_SECONDS
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": datetime.now(UTC).isoformat()}
            self._plane.request("PATCH", f"/api/v1/nodes/{self.name}/status", {"status": {"conditions": [ready]}})

    def cut_off(self):
        """From the API server and the Service. Its processes run on."""
        self.api_link.clear()
        self.service_link.clear()

    def lose(self):
        """Its processes stand still, so that as after a power cut no connection is closed."""
        self.cut_off()
        for container in self.containers:
            container.signal(signal.SIGSTOP)

    def bring_back(self):
        for container in self.containers:
            container.signal(signal.SIGCONT)
        self.api_link.set()
        self.service_link.set()

    def close(self):
        self.bring_back()
        self.api.close()
        self._plane.request("DELETE", f"/api/v1/nodes/{self.name}")
