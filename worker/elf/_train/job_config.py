"""Settings that a job fixes at its start, and that a later worker has to know before it can make its `Trainer`."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import grpc
import torch.distributed as dist

from elf._base import codec
from elf._base.files import local_path
from elf._base.settings import Settings, resolve
from elf._state.readers import ALONE
from elf._state.reading import read_checkpoint
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._description import config_in, describe_config
from elf_proto._errors import CheckpointError, UsageError
from elf_proto._log import get_logger

_MOST_CHARS = 10_000


def job_config(for_new_job: Callable[[int], Mapping[str, Any]], **options: Any) -> dict[str, Any]:
    """The `config` of the job that a `Trainer` with these options would join or resume.

    If there is none, it is what `for_new_job(initial_workers)` returns.
    """
    processes = dist.get_world_size() if dist.is_initialized() else 1
    connection = {name: value for name, value in options.items() if name in inspect.signature(resolve).parameters}
    settings = resolve(**connection, _replica_size=processes)
    if recorded := _of_controller(settings) or _of_checkpoint(options):
        return {name: json.loads(value) for name, value in recorded.items()}
    return dict(for_new_job(max(settings.initial_workers, processes)))


def as_description(config: object) -> dict[str, str]:
    if not (isinstance(config, Mapping) and all(isinstance(name, str) for name in config)):
        raise UsageError(f"config must be a dict with strings for keys, not {config!r}")
    try:
        texts = {name: json.dumps(value, sort_keys=True) for name, value in config.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"config may hold only what JSON can: {error}") from None
    if len(repr(texts)) > _MOST_CHARS:
        raise UsageError(f"config has more than {_MOST_CHARS:,} characters")
    return describe_config(texts)


def _of_controller(settings: Settings) -> Mapping[str, str]:
    if settings.controller is None:
        return {}
    with closing(Client(settings.controller)) as client:
        try:
            request, timeout = pb.ListJobsRequest(job=settings.job), settings.connect_timeout
            jobs = client.stub.ListJobs(request, timeout, client.metadata, wait_for_ready=True).jobs
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                return {}
            raise client.explain(error) from None
    return dict(jobs[0].config)


def _of_checkpoint(options: Mapping[str, Any]) -> Mapping[str, str]:
    for name in ("checkpoint_dir", "resume_from"):
        with suppress(CheckpointError):  # if that matters, the Trainer says so
            if options.get(name) is not None:
                saved = read_checkpoint(local_path(name, options[name]), get_logger(), readers=ALONE.at_a_glance())
                return config_in(codec.decode(saved)["description"])
    return {}
