"""Tensors of any size are moved in chunks on which both ends agree."""

from collections import deque

import torch

from elf._comm import transfer

CPU = torch.device("cpu")


def test_streaming_packs_small_tensors_and_cuts_large_ones(monkeypatch):
    for name, size in [("_SMALL_BYTES", 16), ("_PACK_BYTES", 24), ("_CHUNK_BYTES", 40)]:
        monkeypatch.setattr(transfer, name, size)
    sent = [torch.arange(length, dtype=torch.int32) for length in (3, 0, 25, 1, 3, 2)]
    received, wire = [torch.zeros_like(tensor) for tensor in sent], deque()
    transfer._stream(sent, CPU, lambda chunks: wire.extend(map(torch.clone, chunks)), sending=True)
    assert [len(chunk) for chunk in wire] == [40, 40, 20, 28, 8]
    transfer._stream(received, CPU, lambda chunks: [each.copy_(wire.popleft()) for each in chunks], sending=False)
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
