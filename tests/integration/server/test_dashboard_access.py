"""All of the dashboard can be read and reached: on a narrow screen, with long names, and by keyboard alone."""

import time
from contextlib import ExitStack

import pytest

from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_NAME_CHARS
from support.browser import END, ENTER, TAB
from support.dashboard import begin, hasty_browser, rows, serve, watch
from support.operating import FakeWorker, until

# Text that reaches past the screen, or past the sides of anything that it is in.
CUT_OFF = """
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), found = [];
    while (walker.nextNode()) {
        range.selectNodeContents(walker.currentNode);
        const text = range.getBoundingClientRect();
        for (let e = walker.currentNode.parentElement; e && text.width; e = e.parentElement) {
            const box = e.getBoundingClientRect();
            if (text.left < box.left - 1 || text.right > box.right + 1) found.push(walker.currentNode.data);
        }
    }
    return found;
"""
TIMES_OVERLAP = """
    const boxes = [...document.querySelectorAll("#loss .times text")].map(label => label.getBBox());
    return boxes.slice(1).some((box, place) => box.x < boxes[place].x + boxes[place].width);
"""


@pytest.fixture(scope="module")
def browser():
    with hasty_browser() as browser:
        yield browser


def focused(browser):
    return browser.evaluate("const {id, textContent} = document.activeElement; return id || textContent")


def test_long_names_and_dates_are_whole_on_any_screen(browser, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() - 3 * 86400)  # for dates, which are longer
    job, *names = [letter * MAX_NAME_CHARS for letter in "JWM"]
    with serve() as controller, ExitStack() as stack:
        stays, fails = [stack.enter_context(FakeWorker(controller.address, n, job, 2, 2_000_000)) for n in names]
        gpu = pb.Gpu(model="NVIDIA H100 80GB HBM3", uuid="GPU-" + "0" * 36, memory_total_bytes=80 << 30)
        stays.wait_for_rank().report(gpu=gpu, data_seconds=0.125, wait_seconds=0.125)
        begin(stays, 1_200_000)
        fails.wait_for_rank().quit(pb.Failure.EXCEPTION, "R" * 500)
        watch(browser, controller)
        browser.expect("#events", "R" * 500)
        browser.expect("#loss .times", ":")
        for width in (320, 800, 1080):
            browser.resize(width, 640)
            browser.await_frame()
            assert browser.evaluate(CUT_OFF) == []
            assert not browser.evaluate(TIMES_OVERLAP)
            assert browser.texts("h1") == browser.texts("nav .name") == [job]
            assert [row["Name"] for row in rows(browser, "#workers")] == names[:1]


def test_the_keyboard_reaches_all_and_keeps_its_place(browser):
    browser.resize(320, 400)
    with serve() as controller, ExitStack() as stack:

        def arrive(job):
            """A job that waits is forgotten with its last worker."""
            worker = stack.enter_context(FakeWorker(controller.address, "w", job, initial_workers=2))
            browser.expect("nav .name", job)
            return worker

        watch(browser, controller)
        first, second, _ = arrive("first"), arrive("second"), arrive("third")
        browser.press(TAB)
        browser.press(TAB)
        browser.press(ENTER)
        browser.expect("h1", "second")
        assert focused(browser) == "second waiting"

        first.close()
        until(lambda: browser.texts("nav .name") == ["second", "third"])
        assert focused(browser) == "second waiting"
        second.close()
        until(lambda: browser.texts("nav .name") == ["third"])
        assert focused(browser) == "third waiting"

        browser.press(ENTER)
        other = arrive("third")
        browser.expect("#events", "start")
        assert focused(browser) == "third running"
        other.wait_for_rank().quit(pb.Failure.EXCEPTION, "a long reason " * 40)
        browser.expect("#events", "recovery")
        browser.press(TAB)
        assert focused(browser) == "workers"
        browser.press(TAB)
        browser.press(END)
        until(lambda: browser.evaluate("return document.activeElement.scrollTop"))
        arrive("fourth")
        assert focused(browser) == "events"
        assert browser.evaluate("return document.activeElement.scrollTop") > 0
