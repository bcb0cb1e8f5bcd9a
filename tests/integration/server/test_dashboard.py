"""The dashboard, in a real browser."""

import math

import pytest

from elf_controller import create_controller
from elf_proto import elf_pb2 as pb
from support.browser import chromium
from support.operating import HOSTILE, FakeWorker, until


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def serve():
    return create_controller(http="127.0.0.1:0", lease=600)


def test_the_page_follows_a_job_by_itself_and_keeps_names_as_text(browser):
    with serve() as controller:
        browser.open(f"http://{controller.http_address}/")
        browser.expect("#empty", "No jobs yet")
        options = {"job": HOSTILE, "initial_workers": 2, "total_steps": 2000}
        with (
            FakeWorker(controller.address, "quick", **options) as quick,
            FakeWorker(controller.address, HOSTILE, **options) as slow,
        ):
            gpu = pb.Gpu(model="H100", uuid="GPU-1", load_percent=97)
            quick.wait_for_rank().report(
                1200, samples_per_second=640, loss=0.25, step_seconds=0.1, compute_seconds=0.03
            )
            slow.wait_for_rank().report(1200, step_seconds=0.1, compute_seconds=0.09, gpu=gpu)
            browser.expect("#figures dd", "1,200 / 2,000 2 640 0.25")
            browser.expect("#workers .slowest td", f"1 {HOSTILE} node training 100 ms  90 ms slowest H100, 97% load")
            until(lambda: browser.evaluate("return document.querySelector('#loss .curve')?.getBBox().width"))

            quick.report(loss=math.nan)
            slow.quit(pb.Failure.EXCEPTION, HOSTILE)
            browser.expect("#events td", f"failure {HOSTILE} {HOSTILE}")
            browser.expect("#figures dd", "1,200 / 2,000 1 640 \N{EN DASH}")
            assert browser.texts("h1") == browser.texts("nav a") == [HOSTILE]
            for chart in ("#throughput", "#loss"):
                [marker] = browser.texts(f"{chart} .marker.bad")
                assert f"failure {HOSTILE}: {HOSTILE}" in marker
            assert browser.evaluate("return document.images.length") == 0
            assert browser.errors() == []
    browser.expect("#connection", "does not answer")


def test_the_page_shows_the_phase_and_its_end(browser):
    with serve() as controller, FakeWorker(controller.address, "w", phase=1) as worker:
        worker.wait_for_rank().report(120, phase_end=200)
        browser.open(f"http://{controller.http_address}/")
        browser.expect("#figures dt", "Phase Step")
        browser.expect("#figures dd", "1 120 / 200")


def test_a_click_chooses_among_jobs(browser):
    with (
        serve() as controller,
        FakeWorker(controller.address, "w", "a&b #1"),
        FakeWorker(controller.address, "w", "newer"),
    ):
        browser.open(f"http://{controller.http_address}/")
        browser.expect("h1", "newer")
        browser.click("nav a")
        browser.expect("h1", "a&b #1")


def test_the_page_asks_for_the_token(browser, monkeypatch):
    monkeypatch.setenv("ELF_TOKEN", "open sesame")
    with serve() as controller, FakeWorker(controller.address, "w", "private"):
        url = f"http://{controller.http_address}/"
        browser.open(url)
        browser.expect("#login", "ELF_TOKEN")
        browser.type("#token", "wrong\n")
        browser.expect("#wrong", "not this controller's token")
        assert "private" not in browser.call("GET", "/source")
        browser.type("#token", "open sesame \n")
        browser.expect("h1", "private")
        assert browser.call("GET", "/url") == url
