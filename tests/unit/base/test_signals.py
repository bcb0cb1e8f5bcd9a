"""What SIGTERM and Ctrl-C do, and when."""

import signal

import torch

import elf


def test_signal_handlers_are_put_back():
    model = torch.nn.Linear(1, 1)
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with elf.Trainer(model, torch.optim.SGD(model.parameters())):
        assert signal.getsignal(signal.SIGTERM) != before[0]
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before
