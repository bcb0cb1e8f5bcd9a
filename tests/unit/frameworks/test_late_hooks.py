import torch
from torch import nn

from elf._frameworks.late_hooks import updates_undone


def test_a_replaced_layer_comes_back_only_if_the_state_has_its_contents():
    model = nn.Sequential(trained := nn.Linear(1, 1), nn.Upsample(1))
    with updates_undone(model, [torch.optim.SGD(model.parameters())], [], to_tensors=True):
        model[0], model[1] = nn.Linear(1, 1), nn.Upsample(2)
    assert model[0] is trained and model[1].size == 2
