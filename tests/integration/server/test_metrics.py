"""Prometheus metrics, and the dashboard's data."""

import json
import math

import pytest
from prometheus_client.parser import text_string_to_metric_families

from elf_controller import create_controller
from elf_controller._cli.client import AdminClient
from elf_proto import elf_pb2 as pb
from support.operating import HOSTILE, FakeWorker, fetch, job_info, until


@pytest.fixture
def controller():
    with create_controller(http="127.0.0.1:0", lease=600) as controller:
        yield controller


def scrape(controller, job="default"):
    """From (name, *values of labels but the job's) to value."""
    _, text = fetch(f"http://{controller.http_address}/metrics")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert all(sample.labels.pop("job_name") == job for sample in samples)
    series = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert len(series) == len(samples)
    return series


def test_metrics_follow_a_job_and_go_with_it(controller):
    options = {"job": HOSTILE, "initial_workers": 2, "total_steps": 50}
    with FakeWorker(controller.address, "a", **options) as a, FakeWorker(controller.address, HOSTILE, **options) as b:
        gpu = pb.Gpu(model="H100", uuid="GPU-1", memory_used_bytes=0, temperature_celsius=61)
        a.wait_for_rank().report(7, samples_per_second=640, loss=0.25, step_seconds=0.1, compute_seconds=0.03)
        b.wait_for_rank().report(7, step_seconds=0.1, compute_seconds=0.09, gpu=gpu, checkpoint_age_seconds=1000)
        expected = {
            ("elf_job_state", "running"): 1,
            ("elf_job_state", "failed"): 0,
            ("elf_members",): 2,
            ("elf_step",): 7,
            ("elf_planned_steps",): 50,
            ("elf_samples_per_second",): 640,
            ("elf_loss",): 0.25,
            ("elf_joins_total", "start"): 2,
            ("elf_failures_total", "disconnected"): 0,
            ("elf_worker_step_seconds", "a"): 0.1,
            ("elf_worker_compute_seconds", HOSTILE): 0.09,
            ("elf_gpu_info", "H100", "GPU-1", HOSTILE): 1,
            ("elf_gpu_memory_used_bytes", HOSTILE): 0,
            ("elf_gpu_temperature_celsius", HOSTILE): 61,
        }
        until(lambda: expected.items() <= scrape(controller, HOSTILE).items())
        assert ("elf_gpu_load_percent", HOSTILE) not in scrape(controller, HOSTILE)

        b.close()
        until(lambda: a.status.generation == 2)
        a.report(8, pause_seconds=0.3, pause_generation=2)
        a.report(9)
        until(lambda: scrape(controller, HOSTILE)["elf_step",] == 9)
        series = scrape(controller, HOSTILE)
        assert (series["elf_members",], series["elf_failures_total", "disconnected"]) == (1, 1)
        assert [series["elf_pause_seconds_bucket", limit] for limit in ("0.25", "0.5", "+Inf")] == [0, 1, 1]
        assert series["elf_pause_seconds_sum",] == 0.3
        assert 1000 <= series["elf_checkpoint_age_seconds",] < 1300  # though its writer has gone
        assert not any(HOSTILE in key for key in series)
        a.finish()
    assert scrape(controller, HOSTILE)["elf_samples_per_second",] == 0
    AdminClient(controller.address).forget(HOSTILE)
    assert scrape(controller) == {}


def test_workers_of_one_name_get_a_series_each(controller):
    workers = [FakeWorker(controller.address, name, initial_workers=3) for name in ("w", "w#2", "w")]
    for worker in workers:
        worker.wait_for_rank().report(step_seconds=1)
    until(lambda: sum(key[0] == "elf_worker_step_seconds" for key in scrape(controller)) == 3)
    for worker in workers:
        worker.close()


def test_numbers_that_json_lacks_do_not_break_the_data(controller):
    with FakeWorker(controller.address, "w") as worker:
        worker.wait_for_rank().report(1, loss=math.inf, samples_per_second=math.nan, step_seconds=math.nan)
        until(lambda: job_info(controller.address).step)
        _, text = fetch(f"http://{controller.http_address}/data")
    assert json.loads(text, parse_constant=pytest.fail)["job"]["loss"] is None


def test_the_dashboard_has_the_events_from_before_a_restart(tmp_path):
    with create_controller(state=tmp_path / "state") as first, FakeWorker(first.address, "w") as worker:
        worker.finish()
    with create_controller(state=tmp_path / "state", http="127.0.0.1:0") as second:
        events = json.loads(fetch(f"http://{second.http_address}/data")[1])["events"]
    assert [event["kind"] for event in events] == ["start", "join", "finish"]
