"""The history behind the metrics and the dashboard."""

from elf_controller._server.history import MAX_EVENTS, MAX_POINTS, History
from elf_proto import elf_pb2 as pb


def test_history_is_bounded_and_spans_the_whole_job():
    history = History()
    for second in range(50_000):
        history.sample(second, training=True)
        history.add_event(pb.Event(kind="join", cause="arrived"), second)
    assert MAX_POINTS / 2 <= len(history.points) <= MAX_POINTS
    assert history.points[0].time == 0 and history.points[-1].time > 49_800
    assert (len(history.events), history.totals().events) == (MAX_EVENTS, {("join", "arrived"): 50_000})


def test_the_rate_falls_while_a_step_drags_on():
    history, rates = History(), []
    for now, samples in [(0, 100), (3, 100), (40, 100), (41, 200)]:
        history.add_telemetry(pb.Telemetry(samples=samples, samples_per_second=50, step_seconds=2), 0, now)
        rates.append(history.samples_per_second)
    assert rates == [50, 50, 5, 50]
