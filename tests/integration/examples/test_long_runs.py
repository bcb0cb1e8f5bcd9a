"""The very code of docs/long-runs.md, in float64, through a kill, a join and a resume, against plain PyTorch."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import elf
from support.regression import assert_close, sizes
from support.scripts import blocks, disturb, run_script

CODE = blocks("long-runs.md")
SETUP = "import torch; torch.set_default_dtype(torch.float64)\n" + CODE["Long runs"]


@pytest.fixture
def plain(monkeypatch):
    """The page's data and untrained model."""
    monkeypatch.setattr(elf, "device", lambda: "cpu")
    names = {}
    try:
        exec(SETUP, names)
        yield SimpleNamespace(**names)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture
def disturbed(make_cluster, tmp_path):
    """Returns each step's indices."""

    def run(heading, first_step=0, device="cpu"):
        old, resumed = disturb(make_cluster, SETUP + CODE[heading], tmp_path, first_step=first_step, device=device)
        run.output = old.output + "".join(each.output for each in resumed)
        return dict(old.told("indices")) | dict(resumed[0].told("indices"))

    return run


@pytest.fixture
def first_run(cluster, tmp_path):
    worker = cluster.spawn(run_script, SETUP + CODE["Evaluating first"], tmp_path)
    worker.result()
    return dict(worker.told("indices"))


def fit(model, optimizer, data, batches, scheduler=None):
    for indices in batches:
        x, y = data[indices]
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def steps(batches, indices):
    return [batches[index] for index in indices]


def assert_epochs(batches, samples):
    seen = [index for batch in batches for index in batch]
    for start in range(0, len(seen), samples):
        assert len(set(seen[start : start + samples])) == len(seen[start : start + samples])


def weights(folder, step):
    checkpoint = elf.load_checkpoint(folder)
    assert checkpoint["step"] == step
    return checkpoint["model"]


def test_every_recipe_has_a_test():
    assert len(CODE) == 1 + 8


def test_phases(plain, disturbed, tmp_path):
    batches, model = disturbed("Phases"), plain.model
    optimizer = torch.optim.AdamW(model[2].parameters(), lr=0.02)
    fit(model, optimizer, plain.web, steps(batches, range(12)))
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.005})
    fit(model, optimizer, plain.books, steps(batches, range(12, 26)), CosineAnnealingLR(optimizer, 14))
    assert_close(weights(tmp_path / "phases", 26), model.state_dict())
    assert sorted(index for batch in steps(batches, range(12, 26)) for index in batch) == sorted([*range(100)] * 2)
    assert "other settings" not in disturbed.output and "copy of" not in disturbed.output


def test_a_batch_ramp(plain, disturbed, tmp_path):
    batches = steps(disturbed("A batch ramp"), range(25))
    assert [len(batch) for batch in batches[:13]] == [*range(2, 35, 3), 13, 38]  # the first epoch ends with 13
    assert_epochs(batches, 200)
    fit(plain.model, torch.optim.AdamW(plain.model.parameters(), lr=0.02), plain.web, batches)
    assert_close(weights(tmp_path / "ramp", 25), plain.model.state_dict())


def test_a_token_budget(plain, disturbed, tmp_path):
    lengths, model = torch.randint(1, 9, (200,)), plain.model
    told = disturbed("A token budget")
    batches, optimizer = steps(told, range(len(told))), torch.optim.AdamW(model.parameters(), lr=0.02)
    assert sum(map(len, batches)) == 600 and all(len(each) * lengths[each].max() <= 100 for each in batches)
    assert_epochs(batches, 200)
    for indices in batches:
        x, y = plain.web[indices]
        optimizer.zero_grad()
        ((model(x) - y).square()[:, 0] @ lengths[indices].double() / lengths[indices].sum()).backward()
        optimizer.step()
    assert_close(weights(tmp_path / "budget", len(batches)), model.state_dict())


def test_evaluating_first(plain, disturbed, tmp_path):
    batches, model = disturbed("Evaluating first"), plain.model
    printed = {int(step): float(loss) for step, loss in re.findall(r"before step (\d+) (\S+)", disturbed.output)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    cosine = CosineAnnealingLR(optimizer, 30)
    for start in range(0, 30, 6):
        x, y = plain.books[:]
        assert printed[start] == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-9)
        fit(model, optimizer, plain.web, steps(batches, range(start, start + 6)), cosine)
    assert_close(weights(tmp_path / "run", 30), model.state_dict())


def test_rewinding(plain, first_run, disturbed, tmp_path):
    files = {path: path.stat().st_mtime_ns for path in [tmp_path / "run", *(tmp_path / "run").iterdir()]}
    assert [each.step for each in elf.checkpoints(tmp_path / "run")] == [5, 10, 15, 20, 25, 30]
    kept = [index for index in range(30) if index not in (13, 14, 15)]
    assert disturbed("Rewinding", first_step=5) == {index: first_run[index] for index in kept[5:]}
    optimizer = torch.optim.AdamW(plain.model.parameters(), lr=0.02)
    fit(plain.model, optimizer, plain.web, steps(first_run, kept), CosineAnnealingLR(optimizer, 30))
    assert_close(weights(tmp_path / "run-2", 30), plain.model.state_dict())
    assert files == {path: path.stat().st_mtime_ns for path in files}
    assert len({elf.load_checkpoint(tmp_path / name)["run_id"] for name in ("run", "run-2")}) == 2


def test_extending_a_run(plain, first_run, disturbed, tmp_path):
    batches, model = disturbed("Extending a run", first_step=30), plain.model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    fit(model, optimizer, plain.web, steps(first_run, range(30)), CosineAnnealingLR(optimizer, 30))
    for index in range(30, 50):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + torch.tensor(torch.pi * index / 50).cos().item()) / 2
        fit(model, optimizer, plain.web, [batches[index]])
    assert_close(weights(tmp_path / "run", 50), model.state_dict())


def test_reading_a_checkpoint_without_elf(first_run, tmp_path):
    setup = "import sys; sys.modules['elf'] = None\n" + SETUP.replace("import elf", "").replace("elf.device()", "'cpu'")
    source = setup + CODE["Reading a checkpoint without elf"] + "torch.save(model.state_dict(), 'read.pt')"
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "read.pt"), weights(tmp_path / "run", 30))


CONTRASTIVE = "A loss that spans the batch"


def plain_towers(points, batches):
    towers = nn.ModuleDict({"image": nn.Linear(4, 6), "text": nn.Linear(4, 6)})
    optimizer = torch.optim.AdamW(towers.parameters(), lr=0.02)
    for indices in steps(batches, range(25)):
        images, texts = points[indices, :4], points[indices, :4] + points[indices, 4:]
        logits = 10 * F.normalize(towers["image"](images)) @ F.normalize(towers["text"](texts)).T
        labels = torch.arange(len(indices))
        optimizer.zero_grad()
        ((F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2).backward()
        optimizer.step()
    return towers.state_dict()


def test_a_loss_that_spans_the_batch(plain, disturbed, device, tmp_path):
    batches = disturbed(CONTRASTIVE, device=device)
    assert_close(weights(tmp_path / "clip", 25), plain_towers(plain.points, batches))


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
def test_it_has_the_same_weights_at_any_size(plain, any_cluster, tmp_path, workers):
    """Each epoch's last batch has five samples, so two of seven workers have none."""
    processes = any_cluster.start(run_script, [{}] * workers, SETUP + CODE[CONTRASTIVE], tmp_path)
    assert all(each.result() for each in processes) and sizes(processes[0]) == [workers]
    assert_close(weights(tmp_path / "clip", 25), plain_towers(plain.points, dict(processes[0].told("indices"))))
    assert not any_cluster.events("recovery")
