"""Every name, signature, flag, field, route and value that a release had is still there."""

import copy
import functools
import operator

import pytest

from support.releases import TESTS, without_actor
from support.surface import LEAST, MOST, REQUIRED, breaks, describe


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    with release.processes(tmp_path_factory.mktemp("surface")) as spawn:
        return spawn(describe, release.folder).result()


def test_today_keeps_all_of_it(released, cluster):
    today = cluster.spawn(without_actor, describe, TESTS.parent).result()
    found = breaks(released, today)
    assert not found, "\n".join(found)


GONE = object()
TRAINER, STEPS = ("python", "elf", "Trainer", "()"), ("python", "elf", "Trainer", ".steps", "()")
RUN, PROTO = ("command", "run"), ("proto", "elf.v1")
METRICS = ("http", "/metrics", "text/plain")


def altered(surface, path, value):
    surface = copy.deepcopy(surface)
    parent = functools.reduce(operator.getitem, path[:-1], surface)
    if value is GONE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return surface


def cases(*rows):
    return pytest.mark.parametrize(("path", "value"), [pytest.param(*row, id="/".join(row[0])) for row in rows])


@cases(
    (("python", "elf", "device"), GONE),
    (("python", "elf.testing", "FaultPlan", ".on"), GONE),
    (("python", "elf_controller", "Controller", ".address"), GONE),
    (("python", "elf_proto.elf_pb2_grpc", "ControllerStub"), GONE),
    (("python", "elf", "Variable", ".name"), GONE),
    (("python", "elf", "Step", "__iter__"), GONE),
    (("python", "elf", "Worker", "__exit__"), GONE),
    (("python", "elf", "Worker", ".rank"), {"()": {}}),
    (("python", "elf", "Worker", "()", "step_timeout"), GONE),
    (("python", "elf", "Refused", "bases", "ElfError"), GONE),
    (("python", "elf", "Batch", "fields"), ["should_continue", "needs_broadcast", "shard_number", "more"]),
    (("python", "elf", "load_checkpoint", "result", "run_id"), GONE),
    ((*TRAINER, "connect_timeout", "default"), "5.0"),
    ((*TRAINER, "model", "position"), 1),
    ((*TRAINER, "model", "keyword"), GONE),
    ((*STEPS, "**"), GONE),
    ((*STEPS, "seed"), {REQUIRED: {}, "keyword": {}}),
    ((*STEPS, "more"), {REQUIRED: {}, "keyword": {}}),
    (("environment", "ELF_TLS_CA"), GONE),
    (("slurm environment", "ELF_MAX_REQUEUES"), GONE),
    (("command", "forget"), GONE),
    ((*RUN, "-n"), GONE),
    ((*RUN, "argument 1"), GONE),
    ((*RUN, "--grace", "default"), "30"),
    ((*RUN, "--workers", MOST), 8),
    ((*RUN, "--lease", LEAST), 1),
    ((*RUN, "--job", "environment", "SLURM_JOB_ID"), GONE),
    ((*RUN, "--log-format", "takes", "json"), GONE),
    ((*PROTO, "Controller", "Attend", "request"), [".elf.v1.Report"]),
    ((*PROTO, "Hello", "job", "number"), 99),
    ((*PROTO, "Seat", "rank", "type"), "TYPE_UINT32"),
    ((*PROTO, "JobInfo", "workers", "label"), "LABEL_OPTIONAL"),
    ((*PROTO, "Status", "Phase", "HELD"), 9),
    (("grpc services", "grpc.health.v1.Health"), GONE),
    (("http", "/"), GONE),
    (("http", "/data", "application/json", "points", "[]", "loss"), GONE),
    ((*METRICS, "elf_gpu_info", "labels", "uuid"), GONE),
    ((*METRICS, "elf_checkpoint_age_seconds"), GONE),
    (("json", "status", "jobs", "[]", "workers", "[]", "telemetry", "gpu", "model"), GONE),
    (("json", "events", "cause"), GONE),
    (("helm", "elf-job", "defaults", "controller", "name"), "other"),
    (("helm", "elf-controller", "schema", ".storage", ".size"), GONE),
)
def test_a_removal_or_a_change_is_found(released, path, value):
    found = breaks(released, altered(released, path, value))
    assert found and all(path[-2] in line for line in found)


@cases(
    (("python", "elf", "More"), {"()": {"first": {REQUIRED: {}, "position": 0}}}),
    ((*STEPS, "more"), {"default": "None", "keyword": {}}),
    ((*STEPS, "batch_size"), {"default": "None", "keyword": {}, "position": 1}),
    ((*RUN, "--more"), {"default": "None"}),
    ((*RUN, "--workers", MOST), 4096),
    ((*PROTO, "Status", "Phase", "MORE"), 99),
    (("helm", "elf-job", "defaults", "more"), 1),
)
def test_an_addition_passes(released, path, value):
    assert breaks(released, altered(released, path, value)) == []
