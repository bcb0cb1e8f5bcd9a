"""What the dashboard says of a job, in a real browser."""

import math
import re
import time
from contextlib import ExitStack, closing
from datetime import datetime
from types import SimpleNamespace

import pytest

from elf_controller._cli.client import AdminClient
from elf_proto import elf_pb2 as pb
from support.dashboard import (
    begin,
    event_row,
    figures,
    hasty_browser,
    headline,
    is_drawn_at,
    rows,
    serve,
    spans,
    watch,
    worker_with_checkpoint,
)
from support.operating import HOSTILE, FakeWorker, until

DASH = "\N{EN DASH}"
HOUR = 3600
CHARTS = ("#throughput", "#loss")


@pytest.fixture(scope="module")
def browser():
    with hasty_browser() as browser:
        yield browser


@pytest.fixture
def clock(monkeypatch):
    """The controller's runs `behind` the browser's by that many seconds."""
    clock, real = SimpleNamespace(behind=0), time.time
    monkeypatch.setattr(time, "time", lambda: real() - clock.behind)
    return clock


def await_curves(browser):
    until(lambda: sum(right > left for left, right in spans(browser, ".curve")) == len(CHARTS))


def test_the_page_follows_a_job_by_itself_and_keeps_names_as_text(browser):
    with serve() as controller:
        browser.open("about:blank")
        browser.errors()
        watch(browser, controller)
        browser.expect("#absent", "No jobs yet")
        options = {"job": HOSTILE, "initial_workers": 2, "total_steps": 2000}
        with (
            FakeWorker(controller.address, "quick", **options) as quick,
            FakeWorker(controller.address, HOSTILE, **options) as slow,
        ):
            quick.wait_for_rank().report(1200, samples_per_second=640, loss=0.25)
            slow.wait_for_rank().report(1200, gpu=pb.Gpu(model=HOSTILE, uuid="GPU-1", load_percent=97))
            browser.expect("#figures dd", "1,200 / 2,000 2 640 0.25")
            browser.expect("#workers td", f"{HOSTILE}, 97% load")
            await_curves(browser)

            slow.quit(pb.Failure.EXCEPTION, HOSTILE)
            browser.expect("#events td", f"failure {HOSTILE}  {HOSTILE}")
            browser.expect("#figures dd", "1,200 / 2,000 1 640")
            assert browser.texts("h1") == browser.texts("nav .name") == [HOSTILE]
            for chart in CHARTS:
                [marker] = browser.texts(f"{chart} .marker.bad")
                assert f"failure {HOSTILE}: {HOSTILE}" in marker
            assert browser.evaluate("return document.images.length") == 0
            assert browser.errors() == []


def test_no_script_or_style_runs_but_the_pages_own(browser):
    with serve() as controller:
        watch(browser, controller)
        script = """
            for (const [tag, text] of [["script", "window.ran = true"], ["style", "body { display: none }"]]) {
                document.head.append(Object.assign(document.createElement(tag), {textContent: text}));
            }
            return [window.ran, getComputedStyle(document.body).display, getComputedStyle(document.body).maxWidth];
        """
        assert browser.evaluate(script) == [None, "block", "1240px"]
        browser.expect("#absent", "No jobs yet")


def test_the_page_shows_the_phase_and_its_end(browser):
    with serve() as controller, FakeWorker(controller.address, "w", phase=1) as worker:
        worker.wait_for_rank().report(120, phase_end=200)
        watch(browser, controller)
        browser.expect("#figures dt", "Phase Step")
        browser.expect("#figures dd", "1 120 / 200")


def test_each_members_step_is_split_into_data_compute_and_wait(browser):
    with serve() as controller, ExitStack() as stack:
        names = ("quick", "starved", "bare")
        quick, starved, bare = [stack.enter_context(FakeWorker(controller.address, n, "job", 3)) for n in names]
        watch(browser, controller)
        bare.wait_for_rank().report(1, step_seconds=0.1)
        for worker, data, wait in [(quick, 0.01, 0.06), (starved, 0.07, 0.01)]:
            times = {"compute_seconds": 0.1 - data - wait, "data_seconds": data, "wait_seconds": wait}
            worker.wait_for_rank().report(1, step_seconds=0.1, **times)
        until(lambda: all(row["Step"] == "100 ms" for row in rows(browser, "#workers") or [{"Step": ""}]))
        assert [[row[key] for key in ("State", "Data", "Compute", "Wait")] for row in rows(browser, "#workers")] == [
            ["training", "10 ms", "30 ms", "60 ms"],
            ["training slowest", "70 ms", "20 ms", "10 ms"],
            ["training", DASH, DASH, DASH],
        ]

        quick.report(data_seconds=0.02, wait_seconds=0.05)
        browser.expect("#workers td", "20 ms 30 ms 50 ms")
        script = "return [...document.querySelector('#workers .bar').children].map(e => e.offsetWidth)"
        widths = browser.evaluate(script)
        assert [round(width / sum(widths), 1) for width in widths] == [0.2, 0.3, 0.5]


def test_a_kills_cost_is_at_its_event_and_outlasts_the_controller(browser, clock, tmp_path):
    clock.behind = 60
    with (
        serve(state=tmp_path / "state") as first,
        FakeWorker(first.address, "survivor", initial_workers=2) as survivor,
        FakeWorker(first.address, "victim", initial_workers=2) as victim,
    ):
        watch(browser, first)
        begin(survivor.wait_for_rank(), 100, seconds=98)
        browser.expect("#figures dd", "100.0% 0 s 0")
        clock.behind -= 2.5
        victim.wait_for_rank().close()
        until(lambda: survivor.status.generation == 2)
        begin(survivor, 100, from_step=100, seconds=0, from_generation=1, lost_seconds=2.5, steps_redone=1)
        browser.expect("#events td", "failure victim 2.5 s, 1 step redone")
        assert event_row(browser, "recovery")["Cost"] == ""
        for chart in CHARTS:
            assert browser.texts(f"{chart} .marker.bad text") == ["failure", "2.5 s"]
            assert "Cost: 2.5 s, 1 step redone" in browser.texts(f"{chart} .marker.bad")[0]
        survivor.finish()
        headline(browser, "finished")
        before = figures(browser), rows(browser, "#events"), spans(browser, ".curve")
        assert [before[0][name] for name in ("Goodput", "Time lost", "Steps redone")] == ["97.5%", "2.5 s", "1"]

    browser.expect("#connection", "has shut down")
    with serve(state=tmp_path / "state", http=first.http_address):
        browser.expect("#connection", "live")
        assert (figures(browser), rows(browser, "#events"), spans(browser, ".curve")) == before


def test_an_outage_is_a_gap_and_lost_time_and_the_resume_is_at_its_step(browser, clock):
    clock.behind = 14 * HOUR
    with serve() as controller:
        watch(browser, controller)
        with FakeWorker(controller.address, "old") as old:
            begin(old.wait_for_rank(), 1, seconds=1)
            browser.expect("#figures dd", "640")
            clock.behind -= 99 * 60
            begin(old, 100)
            browser.expect("#figures dd", "100 1 640")
            old.quit(pb.Failure.HARDWARE, "its GPU is lost")
        assert re.match(r"Training stopped at step 100 \(.+\): no worker that has", headline(browser, "interrupted"))
        clock.behind -= 10 * HOUR
        browser.expect("#loss .gap text", "10 h gap")
        assert figures(browser)["Time lost"] == "10 h"

        with worker_with_checkpoint(controller.address, "new") as new:
            begin(new.wait_for_rank(), 41, from_step=40, seconds=1)
            browser.expect("#figures dd", "640")
            clock.behind -= 1
            browser.expect("#events td", "40 resume  11 h, 60 steps redone")
            assert [figures(browser)[name] for name in ("Time lost", "Steps redone")] == ["11 h", "60"]
            clock.behind -= 2 * HOUR
            until(lambda: spans(browser, "#loss .curve")[0][1] > spans(browser, "#loss .gap rect")[0][1] + 20)
            for chart in CHARTS:
                [[left, right]] = spans(browser, f"{chart} .gap rect")
                [[first, last]] = spans(browser, f"{chart} .curve")
                assert first < left < right < last
                assert not is_drawn_at(browser, chart, (left + right) / 2)
                assert is_drawn_at(browser, chart, (right + last) / 2)


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_gets_a_warning_while_it_lasts(browser, loss):
    with serve() as controller, FakeWorker(controller.address, "w") as worker:
        watch(browser, controller)
        worker.wait_for_rank().report(1, loss=loss)
        browser.expect("#not-finite", "The loss is not finite")
        assert figures(browser)["Loss"] == "not finite"
        worker.report(2, loss=3e38)
        browser.expect("#figures dd", "3.00e+38")
        assert browser.texts("#not-finite") == []


def test_the_page_stays_on_its_job_until_another_is_chosen(browser):
    with serve() as controller, FakeWorker(controller.address, "w", "older"):
        watch(browser, controller)
        browser.expect("h1", "older")
        with FakeWorker(controller.address, "w", "a&b #1"):
            browser.expect("nav .name", "older a&b #1")
            assert browser.texts("h1") == ["older"]
            browser.click("nav a:last-child")
            browser.expect("h1", "a&b #1")


def test_a_link_to_a_job_that_is_gone_says_so_until_it_is_back(browser):
    with serve() as controller, FakeWorker(controller.address, "w", "other"):
        with FakeWorker(controller.address, "w", "linked") as worker:
            worker.finish()
        watch(browser, controller, "#job=linked")
        browser.expect("h1", "linked")
        with closing(AdminClient(controller.address)) as client:
            client.forget("linked")
        browser.expect("#absent", "There is no job “linked”")
        assert (browser.texts("h1"), browser.texts("nav .name")) == ([], ["other"])
        with FakeWorker(controller.address, "w", "linked"):
            browser.expect("h1", "linked")
            assert browser.texts("#absent") == []


def test_times_have_dates_unless_they_are_of_today(browser, clock):
    clock.behind = 3 * 86400
    with serve() as controller, FakeWorker(controller.address, "w") as worker:
        watch(browser, controller)
        begin(worker.wait_for_rank(), 1)
        browser.expect("#figures dd", "640")
        began, clock.behind = datetime.fromtimestamp(time.time()), 0
        worker.finish()
        headline(browser, "finished")
        dated = r"\d+ \w+ \d{4} \d\d:\d\d:\d\d"
        assert re.fullmatch(dated, start := event_row(browser, "start")["Time"])
        assert start.startswith(f"{began.day} {began:%b}")
        assert re.fullmatch(r"\d\d:\d\d:\d\d", event_row(browser, "finish")["Time"])
        labels = browser.texts("#throughput .times text")
        assert len(labels) >= 2 and all(re.fullmatch(dated, label) for label in labels)


def test_the_headline_says_what_holds_a_job_up(browser, clock):
    clock.behind = 10 * HOUR
    with serve() as controller, FakeWorker(controller.address, "first", initial_workers=2) as first:
        watch(browser, controller)
        assert re.fullmatch(r"It has not started: .*waits for 2 workers.*", headline(browser, "waiting"))
        with FakeWorker(controller.address, "second", initial_workers=2) as second:
            begin(first.wait_for_rank(), 7)
            browser.expect("#figures dd", "640")
            assert headline(browser, "running") == ""
            clock.behind = 0
            assert headline(browser, "stalled").startswith("No step for 10 h")
            with FakeWorker(controller.address, "w", "other"):
                watch(browser, controller, "#job=other")
                browser.expect("h1", "other")
                assert browser.texts("nav .dot") == ["stalled", "running"]
            watch(browser, controller, "#job=default")
            second.wait_for_rank()
            first.close()
        browser.expect("#headline", "Training is paused at step 7, and no member answers")
        headline(browser, "recovering")


def test_the_headline_says_why_a_job_failed(browser):
    with serve() as controller, FakeWorker(controller.address, "w") as worker:
        watch(browser, controller)
        worker.wait_for_rank().quit(pb.Failure.NO_STATE, "its checkpoint is damaged")
        assert re.match(r"It failed at step 0 \(.+\): its checkpoint is damaged", headline(browser, "failed"))
        assert "Samples a second" not in figures(browser)


def test_the_page_asks_for_the_token(browser, monkeypatch):
    monkeypatch.setenv("ELF_TOKEN", "open sesame")
    with serve() as controller, FakeWorker(controller.address, "w", "private"):
        watch(browser, controller)
        browser.expect("#login", "ELF_TOKEN")
        browser.type("#token:focus", "wrong\n")
        browser.expect("#wrong", "not this controller's token")
        assert "private" not in browser.call("GET", "/source")
        browser.type("#token:focus", "open sesame \n")
        browser.expect("h1", "private")
        assert browser.texts("#login") == []
        assert browser.evaluate("return document.activeElement.id") == "jobs"
        assert browser.call("GET", "/url") == f"http://{controller.http_address}/#job=private"
