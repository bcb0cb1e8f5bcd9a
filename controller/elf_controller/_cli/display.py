"""Jobs, events, stacks, checkpoints and errors in a terminal."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.live import Live
from rich.text import Text

from elf_controller._server.views import to_jsonable
from elf_proto import elf_pb2 as pb
from elf_proto._checkpoints import Checkpoint
from elf_proto._log import printable

_STYLES = {
    **dict.fromkeys(["running", "finished", "start", "resume", "join", "finish"], "green"),
    **dict.fromkeys(["waiting", "recovering", "joining", "leaving", "leave", "recovery", "warning"], "yellow"),
    **dict.fromkeys(["interrupted", "failed", "silent", "failure", "refusal", "interruption", "stop", "error"], "red"),
}
_COLUMNS = ("RANK", "REPLICA", "WORKER", "HOST", "STATE", "STEP", "DATA", "COMPUTE", "WAIT", "GPU")
_NAMES_SHOWN = 8
_NO_ANSWER = "no answer: it is frozen, cut off, in a call that holds Python's lock, or of an earlier release"


def show_error(message: str) -> None:
    sys.stderr.write(f"elf: {printable(message)}\n")


def show_jobs(snapshots: Iterable[Sequence[pb.JobInfo]], as_json: bool, *, live: bool) -> None:
    console = Console(soft_wrap=True)
    if as_json:
        for jobs in snapshots:
            print(json.dumps({"jobs": [to_jsonable(job) for job in jobs]}), flush=True)
    elif live and console.is_terminal:
        with Live(console=console, auto_refresh=False) as screen:
            for jobs in snapshots:
                screen.update(_jobs(jobs), refresh=True)
    else:
        for jobs in snapshots:
            console.print(_jobs(jobs), end="\n\n" if live else "\n")


def show_events(events: Iterable[pb.Event], as_json: bool) -> None:
    """An event that comes again, with its cost, gets another line. In JSON it does not: programs count those."""
    console, newest = Console(soft_wrap=True), (0.0, 0)
    for event in events:
        is_new = event.id > newest[1] or event.time > newest[0]
        newest = (event.time, event.id) if is_new else newest
        if not as_json:
            console.print(_event(event, is_new=is_new))
        elif is_new:
            print(json.dumps(to_jsonable(event)), flush=True)


def show_stacks(answer: pb.ListStacksResponse, as_json: bool) -> None:
    if as_json:
        print(json.dumps(to_jsonable(answer)))
        return
    blocks = [_stack(stack) for stack in answer.stacks] or [Text("no workers")]
    blocks += [Text(f"and {answer.left_out} more: name a job or a worker")] if answer.left_out else []
    Console(soft_wrap=True).print(Text("\n\n").join(blocks))


def show_checkpoints(files: Sequence[Checkpoint], as_json: bool) -> None:
    for file in files:
        if as_json:
            print(json.dumps({"step": file.step, "run_id": file.run_id, "path": str(file.path)}))
        else:
            print(f"step {file.step:<{len(str(files[-1].step))}}  {printable(str(file.path))}")
    if not (files or as_json):
        print("no checkpoints")


def _stack(stack: pb.Stack) -> Text:
    names, thread = sorted(stack.workers), f", thread {stack.thread}" if stack.thread else ""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    count = f"{len(names)} worker{'s' * (len(names) > 1)}"
    title = Text(printable(f"{stack.job}  {count}{thread}: {', '.join(names[:_NAMES_SHOWN])}{more}"), "bold")
    return Text("\n").join([title, *(Text(f"  {printable(line)}") for line in stack.frames or [_NO_ANSWER])])


def _event(event: pb.Event, *, is_new: bool) -> Text:
    who = f"{event.worker} (replica {event.replica})" if event.replica else event.worker
    return Text.assemble(
        (time.strftime("%Y-%m-%d %H:%M:%S  ", time.localtime(event.time)), "dim"),
        printable(f"{event.job}  step {event.step:<6} "),
        (f"{event.kind:<13}", _STYLES.get(event.kind, "")),
        printable(": ".join(filter(None, [who, event.reason if is_new else "training has gone on"]))),
        (f" (cost {_cost(event.lost_seconds, event.steps_redone)})" if event.HasField("lost_seconds") else "", "bold"),
    )


def _cost(seconds: float, steps: int) -> str:
    return (_duration(seconds) or "0 s") + (f", {steps} step{'s' * (steps > 1)} redone" if steps else "")


def _jobs(jobs: Sequence[pb.JobInfo]) -> Text:
    return Text("\n\n").join(Text("\n").join(_job(job)) for job in jobs) if jobs else Text("no jobs")


def _job(job: pb.JobInfo) -> Iterator[Text]:
    facts = [f"phase {job.phase}"] if job.HasField("phase") else []
    facts.append(f"step {job.step}" + (f" of {end}" if (end := job.total_steps or job.phase_end) else ""))
    facts += [f"generation {job.generation}", f"{job.shard} shards"]
    if job.samples_per_second:
        facts.append(f"{job.samples_per_second:,.1f} samples/s")
    if job.HasField("loss"):
        facts.append(f"loss {job.loss:.4g}")
    if job.HasField("checkpoint_age_seconds"):
        facts.append(f"checkpoint {job.checkpoint_age_seconds:.0f} s ago")
    state = (job.state, _STYLES.get(job.state, ""))
    yield Text.assemble((printable(job.name), "bold"), "  ", state, "  ", ", ".join(facts))
    if job.HasField("goodput"):
        yield Text(f"  goodput {job.goodput:.1%}, lost {_cost(job.lost_seconds, job.steps_redone)}")
    if job.stalled:
        yield Text(f"  no step for {_duration(job.step_age_seconds)}: `elf stacks` shows where the workers are", "red")
    if job.reason:
        yield Text(f"  {printable(job.reason)}")
    if job.workers:
        yield from _table(job.workers)


def _table(workers: Sequence[pb.WorkerInfo]) -> Iterator[Text]:
    """Laid out by hand, because a name that was cut or folded to fit could not be pasted into `elf remove`."""
    rows = [_COLUMNS, *([printable(cell) for cell in _row(worker)] for worker in workers)]
    widths = [max(map(cell_len, column)) if any(column[1:]) else 0 for column in zip(*rows, strict=True)]
    for row, style in zip(rows, ["dim", *(_STYLES.get(worker.state, "") for worker in workers)], strict=True):
        cells = [set_cell_size(cell, width) for cell, width in zip(row, widths, strict=True) if width]
        yield Text("  " + "  ".join(cells).rstrip(), style)


def _row(worker: pb.WorkerInfo) -> list[str]:
    telemetry = worker.telemetry
    return [
        str(worker.rank) if worker.HasField("rank") else "-",
        worker.replica,
        worker.name,
        worker.host,
        worker.state,
        _duration(telemetry.step_seconds),
        _duration(worker.data_seconds),
        _duration(worker.compute_seconds or telemetry.compute_seconds) + (" (slowest)" if worker.slowest else ""),
        _duration(worker.wait_seconds),
        ", ".join(_gpu(telemetry.gpu)),
    ]


def _duration(seconds: float) -> str:
    if not seconds:
        return ""
    if seconds >= 600:
        return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _gpu(gpu: pb.Gpu) -> Iterator[str]:
    if gpu.model:
        yield gpu.model
    if gpu.HasField("load_percent"):
        yield f"{gpu.load_percent}% load"
    if gpu.HasField("memory_total_bytes"):
        yield f"{gpu.memory_used_bytes / 2**30:.1f}/{gpu.memory_total_bytes / 2**30:.1f} GiB"
    if gpu.HasField("temperature_celsius"):
        yield f"{gpu.temperature_celsius} C"
    if gpu.uuid:
        yield gpu.uuid
