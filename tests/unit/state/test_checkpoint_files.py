"""A folder of checkpoints, with no job around it."""

import random
import shutil
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

import elf
from elf._base import codec
from elf._state.checkpoints import Checkpointer
from support.regression import saved_steps

FORMAT_1 = Path(__file__).parents[2] / "data" / "checkpoints-1"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my checkpoints"


def test_a_folder_that_cannot_be_made_is_an_error_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    model = torch.nn.Linear(1, 1)
    with pytest.raises(elf.CheckpointError, match="cannot use"):
        elf.Trainer(model, torch.optim.SGD(model.parameters()), checkpoint_dir=tmp_path / "file")


def test_no_flipped_bit_loads_as_other_values(folder):
    shutil.copytree(FORMAT_1, folder)
    (path,) = folder.glob("step-*.pt")
    whole, expected, rng = path.read_bytes(), elf.load_checkpoint(folder), random.Random(0)
    directory = whole.index(b"PK\1\2")  # which no checksum covers
    refused = 0
    for place in rng.sample(range(directory), 100) + rng.sample(range(directory, len(whole)), 400):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :])
        try:
            loaded = elf.load_checkpoint(folder)
        except elf.CheckpointError:
            refused += 1
        else:
            assert codec.dumps(loaded) == codec.dumps(expected), f"byte {place}"
    assert refused > 100


def test_a_newer_format_is_an_error_and_not_damage(folder):
    shutil.copytree(FORMAT_1, folder)
    torch.save({"format": 3}, folder / "step-000000011-a-b.pt")
    with pytest.raises(elf.CheckpointError, match="needs a newer release"):
        elf.load_checkpoint(folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(folder):
    folder.mkdir()
    torch.save({"format": 1, "skeleton": Touches(folder / "ran"), "tensors": []}, folder / "step-000000001-a-b.pt")
    with pytest.raises(elf.CheckpointError, match="damaged"):
        elf.load_checkpoint(folder)
    assert not (folder / "ran").exists()


def test_the_writer_outlives_an_unexpected_error(folder):
    log, state = Mock(), codec.encode({"weights": torch.ones(2)})
    checkpointer = Checkpointer(folder, log, on_published=Mock())
    with patch("torch.save", side_effect=MemoryError("no memory is left")):
        checkpointer.write_in_background(1, "run", state)
        checkpointer.wait()
    checkpointer.write_in_background(2, "run", state)
    checkpointer.wait()
    assert saved_steps(folder) == [2]
    log.error.assert_called_once_with("checkpoint failed, and training goes on", reason="no memory is left")
