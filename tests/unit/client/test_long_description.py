"""A model with so many tensors that its description is beyond the controller's limit for a message."""

from contextlib import ExitStack, closing

import pytest

import elf
from elf._base.settings import resolve
from elf._client.description import within_limit
from elf._client.participant import JobSpec
from elf._client.session import Session
from elf._client.telemetry import Telemetry


def describe(count):
    name = "the parameter base_model.model.layers.{}.mlp.experts.down_proj.lora_A.default.weight"
    return {name.format(number): "float32[16, 4096]" for number in range(count)} | {"batch_size": "8"}


def test_one_that_fits_is_sent_as_older_releases_send_it():
    assert within_limit(description := describe(30_000)) == description


def test_one_that_does_not_is_accepted_and_still_compared():
    def join(description):
        session = Session(resolve(controller, initial_workers=3), None, Telemetry(), leave_timeout=1)
        sessions.enter_context(closing(session)).join(JobSpec(description))

    description = describe(50_000)
    with elf.create_controller() as controller, ExitStack() as sessions:
        join(description)
        join(dict(reversed(description.items())))
        with pytest.raises(elf.Refused, match="batch_size is 9 here, but 8"):
            join(description | {"batch_size": "9"})
        with pytest.raises(elf.Refused, match="the other tensors' names, types and shapes"):
            join(description | {max(description): "float32[1]"})
