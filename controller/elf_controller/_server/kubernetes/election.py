"""When a candidate may write its name into the Lease, and for how long it then leads. It has no I/O and no clock.

No time is compared between hosts: each counts from what it has sent or seen itself.
"""

import math

LEASE_SECONDS = 15  # for which a Lease must be seen unchanged before it is taken
LEAD_SECONDS = 10  # from sending a renewal. The rest allows for clocks that run at different rates


class Election:
    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.turn = 0  # changes whenever another may have led, even if no time seems to have passed
        self._seen_version = ""
        self._seen_since = math.inf
        self._leads_until = -math.inf

    def on_read(self, holder: str, version: str, now: float) -> bool:
        """Whether to write over that version. `now` is from after the answer came."""
        if version != self._seen_version:
            self._seen_version, self._seen_since = version, now
        if holder != self.identity:
            self.resign()
        return holder in ("", self.identity) or now - self._seen_since >= LEASE_SECONDS

    def on_written(self, sent: float) -> None:
        """`sent` is from before the request went."""
        self._leads_until = sent + LEAD_SECONDS

    def resign(self) -> None:
        self.turn += 1
        self._leads_until = -math.inf

    def leads(self, now: float) -> bool:
        return now < self._leads_until
