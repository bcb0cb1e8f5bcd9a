"""What the dashboard says when its controller ends. Its page polls at the usual pace here."""

import json
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from elf_controller._server import dashboard_viewers
from support.browser import chromium
from support.dashboard import figures, headline, rows, serve, watch
from support.launching import OWN, PRELUDE
from support.operating import SECONDS, Background, FakeWorker, fetch, until


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def start_run(folder, body):
    script = folder / "train.py"
    script.write_text(PRELUDE + "from elf_proto import elf_pb2 as pb\n" + textwrap.dedent(body))
    return Background("run", "-n", 1, *OWN, "--http", "127.0.0.1:0", "--max-restarts", 0, script)


@pytest.mark.parametrize(
    ("ending", "code", "state", "words"),
    [
        ("worker.finish()", 0, "finished", "It finished at step 0"),
        pytest.param(
            "worker.quit(pb.Failure.NO_STATE, 'no file'); sys.exit(1)",
            1,
            "failed",
            "): no file",
            marks=pytest.mark.long,
        ),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "stopped", "with every worker lost"),
        (
            "signal.signal(signal.SIGTERM, leave); os.kill(os.getppid(), signal.SIGTERM); idle()",
            143,
            "stopped",
            "its last worker left (it got SIGTERM)",
        ),
    ],
    ids=["finish", "failure", "crash", "signal"],
)
def test_the_page_says_how_elf_run_ended(browser, tmp_path, ending, code, state, words):
    body = f"""
        def leave(*_):
            worker.quit(reason="it got SIGTERM")
            sys.exit(143)

        worker = join().wait_for_rank()
        print("joined")
        await_file("end")
        {ending}
    """
    with start_run(tmp_path, body) as run:
        run.expect("joined")
        browser.open(run.expect(r"dashboard=(\S+)")[0])
        headline(browser, "running")
        (tmp_path / "end").touch()
        assert run.wait() == code
    browser.expect("#connection", "the controller has shut down")
    assert words in headline(browser, state)
    assert bool(browser.texts("#run-error")) == (state == "stopped" and code == 1)


@pytest.mark.parametrize(
    ("beginning", "words"),
    [("join().finish()", "its result may be missing"), ("pass", "workers crashed")],
    ids=["after the finish", "before the start"],
)
def test_the_page_tells_of_an_error_that_only_elf_run_has_seen(browser, tmp_path, beginning, words):
    body = f"""
        await_file("end")
        {beginning}
        raise OSError("<b>the disk is full</b>")
    """
    with start_run(tmp_path, body) as run:
        browser.open(run.expect(r"dashboard=(\S+)")[0])
        browser.expect("#connection", "live")
        (tmp_path / "end").touch()
        assert run.wait() == 1
        error = run.expect(f"elf: (.*{words}.*)")[0]
    browser.expect("#run-error", f"elf run ended with an error: {error}")


def test_the_page_keeps_the_ending_until_a_controller_is_back(browser):
    with serve() as first, FakeWorker(first.address, "w") as worker:
        worker.wait_for_rank().report(5)
        worker.finish()
        browser.open("about:blank")
        browser.errors()
        watch(browser, first)
        headline(browser, "finished")
    until(browser.errors)  # a poll has failed
    assert browser.texts("#connection") == ["the controller has shut down"]
    assert (headline(browser, "finished")[:21], figures(browser)["Step"]) == ("It finished at step 5", "5")
    with serve(http=first.http_address) as second, FakeWorker(second.address, "w"):
        headline(browser, "running")
        assert browser.texts("#connection") == ["live"]


@pytest.mark.parametrize(("sent", "words"), [(signal.SIGKILL, "does not answer"), (signal.SIGTERM, "has shut down")])
def test_a_job_that_outlives_its_controller_is_neither_running_nor_stopped(browser, sent, words):
    with Background("controller", *OWN, "--http", "127.0.0.1:0") as controller, FakeWorker(controller.address(), "w"):
        browser.open(controller.expect(r"dashboard=(\S+)")[0])
        headline(browser, "running")
        controller.process.send_signal(sent)
        browser.expect("#connection", words)
        assert "it was running at step 0" in headline(browser, "unknown")
        assert [row["State"] for row in rows(browser, "#workers")] == ["training"]


def is_closing(controller, query=""):
    return json.loads(fetch(f"http://{controller.http_address}/data?{query}")[1])["closing"]


def test_a_controller_waits_for_each_open_page_and_for_no_other_client(monkeypatch):
    monkeypatch.setattr(dashboard_viewers, "PATIENCE_SECONDS", 2 * SECONDS)
    with ThreadPoolExecutor() as pool, serve() as controller:
        assert not any(is_closing(controller, query) for query in ("", "page=one", "page=two"))
        stopped = pool.submit(controller.stop)
        until(lambda: is_closing(controller, "page=one"))
        with pytest.raises(TimeoutError):
            stopped.result(0.1)
        assert is_closing(controller, "page=two")
        until(lambda: not controller._server._thread.is_alive())


def test_a_controller_does_not_wait_long_for_a_page_that_was_closed(monkeypatch):
    monkeypatch.setattr(dashboard_viewers, "PATIENCE_SECONDS", 0.1)
    with serve() as controller:
        assert not is_closing(controller, "page=one")
    assert not controller._server._thread.is_alive()
