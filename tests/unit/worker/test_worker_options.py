"""`elf.Worker` refuses bad options before it connects, with the cause named."""

import re

import pytest

import elf


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"controller": text}, "is not HOST:PORT") for text in ("", "host", "host:", "a:99999", "http://a:1")),
        ({"controller": 29600}, "controller must be HOST:PORT"),
        ({"job": ""}, "the job's name is empty"),
        ({"name": "a\nb"}, "cannot be printed"),
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"device": "meta"}, "not on meta"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"initial_workers": 0}, "initial_workers must be a whole number, 1 or more, not 0"),
        ({"initial_workers": 2}, "initial_workers is 2 but no controller is named"),
        ({"initial_workers": 10**6}, "4096 workers at most"),
        ({"shards_per_batch": 2.5}, "shards_per_batch must be a whole number"),
        ({"shards_per_batch": 2**62}, "shards_per_batch is 4611686018427387904; the limit is"),
        ({"step_timeout": float("nan")}, "step_timeout must be a positive number of seconds"),
        ({"faults": [False]}, "faults must be an elf.testing.FaultPlan"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(elf.UsageError, match=re.escape(cause)):
        elf.Worker(**options)


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_a_launcher_without_a_controller(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(elf.UsageError, match=f"{variable} is 4 but no controller is named"):
        elf.Worker()
    monkeypatch.setenv(variable, "1")
    elf.Worker().close()
