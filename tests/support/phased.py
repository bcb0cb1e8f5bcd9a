"""A float64 job of three phases, trained with elf and in plain PyTorch. The code between them does all that it may."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR

import elf
from support.regression import assert_close, batches, dataset

STEPS = 18  # six in each
SAMPLES = (50, 20, 30)
SCHEDULES = (
    {"batch_size": 8, "max_steps": 6},
    {"batch_size": lambda index: index, "seed": 1},  # until a `break`
    {"batch_size": 10, "epochs": 2, "micro_batch_size": 4},
)


class Script:
    def __init__(self, device="cpu", lr=0.02):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).to(device, torch.float64)
        self.model[0].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model[2].parameters(), lr=lr)
        self.state = {"scheduler": LinearLR(self.optimizer, 0.1, total_iters=4)}

    def prepare(self, phase):
        """Twice is not the same as once."""
        model, optimizer = self.model, self.optimizer
        if phase == 1:
            self.state["teacher"] = copy.deepcopy(model).requires_grad_(False)
            optimizer.param_groups[0]["lr"] *= 0.5
            optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters(), "lr": 0.005})
            self.state["scheduler"] = CosineAnnealingLR(optimizer, 20)
        elif phase == 2:
            torch.manual_seed(2)
            model[2] = nn.Sequential(model[2], nn.Tanh(), nn.Linear(1, 1).to(model[0].weight))
            model[0].weight.detach().mul_(0.9)
            optimizer.add_param_group({"params": model[2][2].parameters()})
            self.state["scheduler"] = CosineAnnealingLR(optimizer, 6)

    def loss(self, x, y):
        return F.mse_loss(self.model(x), (y + self.state["teacher"](x)) / 2 if "teacher" in self.state else y)

    def update(self):
        self.optimizer.step()
        self.state["scheduler"].step()


def plain(skip=()):
    script = Script()
    for phase, samples in enumerate(SAMPLES):
        script.prepare(phase)
        schedule = {key: value for key, value in SCHEDULES[phase].items() if key != "micro_batch_size"}
        if phase == 1:
            schedule |= {"batch_size": lambda index: index + 6, "max_steps": 6}
        for index, indices in enumerate(batches(samples, **schedule), 6 * phase):
            if index not in skip:
                script.optimizer.zero_grad()
                script.loss(*dataset(samples)[indices]).backward()
                script.update()
    return script.model.state_dict()


def train(actor, changes=None, phases=3, lr=0.02, **options):
    """`changes` are to each phase's arguments. Its script also has the place "between", with the coming phase."""
    script = Script(actor.device, lr)
    with elf.Trainer(script.model, script.optimizer, state=script.state, **options) as trainer:
        for phase in range(phases):
            actor.at("between", phase, trainer)
            script.prepare(phase)
            schedule = SCHEDULES[phase] | {"final": phase == 2} | (changes or {}).get(phase, {})
            for step in trainer.steps(dataset(schedule.pop("samples", SAMPLES[phase])), **schedule):
                actor.at("before", step.index, trainer)
                for x, y in step:
                    step.backward(script.loss(x, y))
                    actor.at("inside", step.index, trainer)
                script.update()
                actor.tell("step", (step.index, trainer.world_size))
                actor.tell("place", (step.phase, step.index, step.epoch, step.is_last))
                actor.tell("rates", (step.index, [group["lr"] for group in script.optimizer.param_groups]))
                actor.at("after", step.index, trainer)
                if step.index == 11 and trainer.is_leader:
                    break
    return {"weights": script.model.state_dict(), "leader": trainer.is_leader}


def assert_finished(processes, **options):
    results = [process.result() for process in processes]
    for result in results:
        assert_close(result["weights"], plain(**options))
    assert sum(result["leader"] for result in results) == 1
