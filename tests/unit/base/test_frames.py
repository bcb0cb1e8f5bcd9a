"""Looking at other threads."""

import subprocess
import sys

from support.operating import SECONDS

# Collecting a thread-local takes the lock that the look holds, and new frames give the look something to allocate.
SCRIPT = """
import gc, threading
from elf._base.frames import current_frames

class Garbage:
    def __init__(self):
        self.local, self.cycle = threading.local(), self

def look():
    Garbage()
    current_frames()

for _ in range(8):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
for threshold in range(1, 200):
    gc.set_threshold(threshold % 20 + 1)
    look()
assert gc.isenabled()
"""


def test_a_garbage_collection_does_not_deadlock_it():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=SECONDS).returncode == 0
