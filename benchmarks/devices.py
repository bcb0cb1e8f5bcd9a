"""Time and memory, on the CPU or a GPU."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch


class Usage(NamedTuple):
    """In bytes."""

    resident: int
    reserved: int = 0  # by torch's allocator
    device: int = 0  # by all processes on the GPU


def now(device: torch.device) -> float:
    """The time once the device has caught up. All processes share this clock."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.monotonic()


def peak_bytes(device: torch.device) -> int:
    """Of tensors on a GPU; of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def reset_peak(device: torch.device) -> int:
    """Returns what is in use now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes(device)


def usage(device: torch.device) -> Usage:
    resident = psutil.Process().memory_info().rss
    if device.type != "cuda":
        return Usage(resident)
    free, total = torch.cuda.mem_get_info(device)
    return Usage(resident, torch.cuda.memory_reserved(device), total - free)
