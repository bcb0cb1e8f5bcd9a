"""A backward pass on several CUDA streams: a bucket is sent only behind all that have written into it."""

from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from elf._sync import buckets
from elf._sync.bucketed import BucketedReducer

SIZE = 10_000  # too much for the control channel, and two still share a bucket


class Wire:
    """A group whose allreduce, like NCCL's, sees what the current stream has waited for and no more."""

    size, version = 2, 1  # in which even a lone CPU bucket goes through the back end

    def __init__(self):
        self.sent = []

    def start_allreduce(self, tensor):
        self.sent.append(tensor.clone())

    def wait(self, works):
        pass


def step(reducer, wire, forward):
    """Says whether the bucket went during the backward pass."""
    wire.sent.clear()
    reducer.begin(wire)
    reducer.backward(forward(), last_part=True)
    early = bool(wire.sent)
    report = reducer.start_reduce()
    reducer.end(reducer.finish_reduce([report, report]))
    return early


def make(device):
    model = nn.ParameterList(torch.ones(SIZE, device=device) for _ in range(2))
    return model, BucketedReducer(list(model), set(range(len(model))), keep_local=False), Wire()


@pytest.mark.gpu
@pytest.mark.parametrize("slow", [0, 1])  # whichever gradient autograd makes first, one case delays it
def test_a_bucket_holds_the_gradient_of_a_slow_stream(slow):
    model, reducer, wire = make("cuda:0")
    main, streams, seen = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in model], set()

    def delay(gradient):
        seen.add(torch.cuda.current_stream())
        torch.cuda._sleep(200_000_000)  # cycles: about a tenth of a second

    def forward(factor):
        losses = []
        for parameter, stream in zip(model, streams, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                losses.append((parameter * factor).sum())
        for stream in streams:
            main.wait_stream(stream)
        return losses[0] + losses[1]

    model[slow].register_hook(delay)
    for factor in (1.0, 2.0, 3.0, 4.0):  # the first steps load kernels and allocate, which makes streams wait anyway
        early = step(reducer, wire, lambda factor=factor: forward(factor))
        torch.cuda.synchronize()
        assert early or factor == 1
        (sent,) = wire.sent
        assert sent.unique().tolist() == [factor]
    assert seen == {streams[slow]}


@pytest.mark.parametrize("handles", [(7, 7), (7, 8)], ids=["one stream", "two"])
def test_only_other_streams_are_waited_for(monkeypatch, handles):
    model, reducer, wire = make("cpu")
    current, waits, copies = [0], [], []

    def current_stream(_gpu):
        return Mock(handle=current[0], wait_stream=lambda other: waits.append((current[0], other.handle, wire.sent[:])))

    @contextmanager
    def on_stream(stream):
        before, current[0] = current[0], stream.handle
        yield
        current[0] = before

    def copy(views, gradients, copy=torch._foreach_copy_):
        copies.extend((current[0], gradient[0].item()) for gradient in gradients)
        copy(views, gradients)

    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(buckets, "_current_handle", lambda _gpu: current[0])
    monkeypatch.setattr(torch.cuda, "current_stream", made := Mock(side_effect=current_stream))
    for parameter, handle in zip(model, handles, strict=True):
        parameter.register_hook(lambda _, handle=handle: current.__setitem__(0, handle))
    step(reducer, wire, lambda: model[0].sum() + model[1].sum())
    reducer._buckets[0]._gpu = 0
    monkeypatch.setattr(torch, "_foreach_copy_", copy)
    assert step(reducer, wire, lambda: model[0].sum() * handles[0] + model[1].sum() * handles[1])
    assert sorted(copies) == [(handle, handle) for handle in handles]  # each on the stream that made it
    assert waits == [(current[0], other, []) for other in set(handles) - set(current)]
    assert len(set(handles)) > 1 or made.call_count == 1  # for the bucket, and not for each gradient
