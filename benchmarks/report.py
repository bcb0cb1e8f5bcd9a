"""A run's options, and its results as Markdown rows and as JSON."""

import json
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

_COLUMNS = ("Measure", "Contestant", "n", "Median", "Quartiles", "Worst", "Ratio", "Target")
_UNITS = {"s": 1, "ms": 1e3, "µs": 1e6, "MiB": 2**-20, "%": 100, "": 1}


@dataclass(frozen=True)
class Options:
    contestants: Sequence[str]
    device: torch.device
    trials: int | None  # None, here and for `seconds`: the measure's own default
    seconds: float | None
    only: str
    plain: bool
    profile: bool
    tiny: bool
    together: bool
    output: Path

    def among(self, *contestants: str) -> list[str]:
        return [name for name in contestants if name in self.contestants]


class Report:
    def __init__(self, measure: str, options: Options) -> None:
        self.raw: dict[str, Any] = {}
        self.failed = False
        self._options = options
        self._path = options.output / f"{time.strftime('%Y%m%d-%H%M%S')}-{measure}.json"
        self._rows: list[dict[str, Any]] = []
        print(f"\n### {measure}\n\n{_line(_COLUMNS)}\n{_line(['---'] * len(_COLUMNS))}", flush=True)

    def row(
        self,
        measure: str,
        contestant: str,
        values: Sequence[float],
        unit: str,
        *,
        ratio: str = "",
        target: str = "",
        more_is_better: bool = False,
    ) -> None:
        """`values` are in seconds, bytes or fractions."""
        least, low, median, high, most = map(_digits, np.percentile(values, [0, 25, 50, 75, 100]) * _UNITS[unit])
        spread = (f"{low} to {high}", f"{least if more_is_better else most} {unit}") if len(values) > 1 else ("", "")
        cells = (measure, contestant, str(len(values)), f"{median} {unit}", *spread, ratio, target)
        print(_line(cells), flush=True)
        self._rows.append({"row": _line(cells), "values": list(values)})

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is shown in the table, and does not cost the rest of the run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed = True
            self._rows.append({"row": _line([what, f"**failed**: {error}"])})
            print(self._rows[-1]["row"], flush=True)

    def save(self) -> None:
        if not self._rows:
            self.failed = True
            print("\nNothing was measured: --contestants or --only rules it all out.")
        content = {"options": vars(self._options), "torch": torch.__version__, "rows": self._rows, "raw": self.raw}
        self._path.write_text(json.dumps(content, default=str))


def judged(target: str, met: bool | np.bool_) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def median_interval(values: np.ndarray) -> np.ndarray:
    """Where their median lies with 95% confidence, by the bootstrap."""
    resamples = np.random.default_rng(0).choice(values, (2000, len(values)))
    return np.percentile(np.median(resamples, axis=1), [2.5, 97.5])


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cell.strip() for cell in cells)} |"
