"""Reads the dashboard in a browser, and makes the jobs that it shows."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

from elf_controller import create_controller
from elf_proto import elf_pb2 as pb
from support.browser import chromium
from support.operating import FakeWorker


@contextmanager
def hasty_browser():
    """Its pages poll ten times a second."""
    with chromium() as browser:
        browser.hasten_timers(10)
        yield browser


def serve(**options):
    return create_controller(**{"http": "127.0.0.1:0", "lease": 600} | options)  # fake workers send no heartbeats


def watch(browser, controller, fragment=""):
    browser.open(f"http://{controller.http_address}/{fragment}")


def headline(browser, state):
    """Waits for that state, and returns the words under it."""
    browser.expect("#state", state)
    assert browser.texts("nav [aria-current=true] .dot") == [state]
    return "".join(browser.texts("#headline"))


def figures(browser):
    script = "return [...document.querySelectorAll('#figures div')].map(e => [...e.children].map(c => c.textContent))"
    return dict(browser.evaluate(script))


def rows(browser, table):
    """Each as a dict by the columns' titles."""
    script = "return [...document.querySelectorAll(arguments[0])].map(row => [...row.cells].map(c => c.textContent))"
    titles, *cells = browser.evaluate(script, f"{table} tr") or [[]]
    return [dict(zip(titles, row, strict=True)) for row in cells]


def event_row(browser, kind):
    """The newest of that kind."""
    return next(row for row in rows(browser, "#events") if row["Event"] == kind)


def spans(browser, selector):
    """From where to where each element reaches in its chart."""
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getBBox()).map(b => [b.x, b.x + b.width])"
    return browser.evaluate(script, selector)


def is_drawn_at(browser, chart, x):
    script = """
        const curve = document.querySelector(arguments[0]), heights = Array(curve.ownerSVGElement.clientHeight).keys();
        return [...heights].some(y => curve.isPointInStroke(new DOMPoint(arguments[1], y)))
    """
    return browser.evaluate(script, f"{chart} .curve", x)


def worker_with_checkpoint(address, name):
    with mock.patch.object(pb, "Hello", partial(pb.Hello, can_resume=True)):
        return FakeWorker(address, name)


def begin(worker, step, *, from_step=0, seconds=100.0, **pause):
    """Reports that in its generation it has come from `from_step` to `step`, in that many seconds."""
    pauses = [pb.Pause(generation=worker.status.generation, step=from_step, age_seconds=seconds, **pause)]
    worker.telemetry.ClearField("pauses")
    worker.report(step, pauses=pauses, step_age_seconds=0, step_seconds=1, samples_per_second=640, loss=0.25)
    worker.telemetry.ClearField("pauses")
