"""Keeping, listing and reading checkpoints, and starting a new run from one."""

import json
import shutil
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch

import elf
from elf._base import codec
from support.harness import kill
from support.operating import elf_in_process
from support.regression import assert_close, assert_finished, build, dataset, plain, saved_steps, train


def run(steps, state=None, **options):
    model, optimizer, _ = build()
    with elf.Trainer(model, optimizer, state=state, progress=False, **options) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=steps):
            for x, y in step:
                step.backward((model(x) - y).square().mean())
            optimizer.step()
    return model.state_dict()


@pytest.fixture
def folder(tmp_path):
    for steps in (2, 4, 6, 8):
        run(steps, checkpoint_dir=tmp_path / "my run", checkpoint_keep=None)
    return tmp_path / "my run"


@pytest.mark.parametrize(("keep", "steps"), [(None, [2, 4, 6, 8, 9]), (1, [9]), (4, [4, 6, 8, 9])])
def test_how_many_are_kept(folder, keep, steps):
    run(9, checkpoint_dir=folder, checkpoint_keep=keep)
    assert saved_steps(folder) == steps


def test_any_of_them_can_be_listed_and_read(folder, monkeypatch, capsys):
    found = elf.checkpoints(folder)
    assert [each.step for each in found] == [2, 4, 6, 8] and elf.checkpoints(folder / "none") == []
    copy = shutil.copy(found[1].path, folder.parent / "good.pt")
    for given in ((folder, 4), (found[1],), (str(found[1].path), 4), (copy,)):
        assert_close(elf.load_checkpoint(*given)["model"], run(4))
    assert elf.load_checkpoint(directory=folder)["step"] == 8
    capsys.readouterr()
    lines = elf_in_process(monkeypatch, capsys, "checkpoints", str(folder))[1].splitlines()
    assert lines == [f"step {each.step}  {each.path}" for each in found]
    lines = elf_in_process(monkeypatch, capsys, "checkpoints", str(folder), "--json")[1].splitlines()
    assert [json.loads(line)["path"] for line in lines] == [str(each.path) for each in found]
    assert elf_in_process(monkeypatch, capsys, "checkpoints", str(folder / "none"))[0] == 1


def test_what_cannot_be_read_is_named(folder):
    second, last = elf.checkpoints(folder)[1::2]
    with pytest.raises(elf.CheckpointError, match="no checkpoint of step 5, only of 2, 4, 6, 8"):
        elf.load_checkpoint(folder, 5)
    with pytest.raises(elf.CheckpointError, match="not a checkpoint of step 5, but of 4"):
        elf.load_checkpoint(second, 5)
    second.path.write_bytes(b"")
    for given in ((folder, 4), (second,)):
        with pytest.raises(elf.CheckpointError, match="damaged"):
            elf.load_checkpoint(*given)
    edited = torch.load(last.path)
    edited["model"]["0.bias"] = edited["model"]["0.bias"] + 1
    torch.save(edited, last.path)
    with pytest.raises(elf.CheckpointError, match=r"'model' in .* has been edited"):
        elf.load_checkpoint(folder)


def test_any_state_opens_with_torch_alone_and_comes_back_exactly(tmp_path):
    values = {
        "arrays": [np.arange(3), np.float32(0.5), np.array(["a"]), np.array([1], ">u2"), np.datetime64("2020-01-01")],
        "containers": [deque([1], 2), {frozenset({1}): {2}}, Counter("aa"), OrderedDict(a=(b"", b"x", bytearray(1)))],
        "others": [float("nan"), 1j, 10**1000, torch.float16, torch.device("cpu"), torch.eye(2).to_sparse()],
    }
    run(1, {"notes": elf.State(**values)}, checkpoint_dir=tmp_path)
    notes = torch.load(elf.checkpoints(tmp_path)[0].path, weights_only=True)["state"]["notes"]
    assert notes["arrays"][0].tolist() == [0, 1, 2] and notes["containers"][:2] == [[1], {(1,): {2}}]
    assert codec.dumps(elf.load_checkpoint(tmp_path)["state"]["notes"]) == codec.dumps(values)


def test_no_tensor_is_stored_twice(tmp_path):
    run(1, {"notes": elf.State(large=torch.zeros(1 << 20))}, checkpoint_dir=tmp_path)
    assert elf.checkpoints(tmp_path)[0].path.stat().st_size < 1.1 * (4 << 20)


def test_a_fork_passes_over_a_damaged_file_and_leaves_it(folder):
    (newest := elf.checkpoints(folder)[-1].path).write_bytes(b"")
    assert_close(run(9, resume_from=folder), run(9))
    assert newest.exists() and saved_steps(folder) == [2, 4, 6, 8]


def test_a_fork_needs_its_origin_only_at_first(folder, tmp_path):
    run(5, resume_from=elf.checkpoints(folder)[0], checkpoint_dir=tmp_path / "fork")
    shutil.rmtree(folder)
    assert_close(run(7, resume_from=folder, checkpoint_dir=tmp_path / "fork"), run(7))
    with pytest.raises(elf.CheckpointError, match="there is no checkpoint"):
        run(7, resume_from=folder)


def test_going_back_within_one_folder_is_refused(folder):
    for origin in (folder, elf.checkpoints(folder)[0]):
        with pytest.raises(elf.UsageError, match="a checkpoint_dir of its own"):
            run(9, resume_from=origin, checkpoint_dir=folder)


def test_a_finished_job_is_rewound_under_the_same_controller(cluster, tmp_path):
    first = cluster.spawn(train, checkpoint_dir=tmp_path / "a", checkpoint_every=10).result()
    options = {"resume_from": elf.checkpoints(tmp_path / "a")[0].path, "checkpoint_dir": tmp_path / "b"}
    fork = cluster.spawn(train, **options)
    assert_finished([fork])
    assert fork.told("step")[0][0] == 10 and fork.result()["run_id"] != first["run_id"]
    late = cluster.spawn(train, script={("before", 10): kill}, **options)
    assert late.exit_code() == 0 and "nothing to do" in late.output
    assert_close(elf.load_checkpoint(tmp_path / "b")["model"], plain())
