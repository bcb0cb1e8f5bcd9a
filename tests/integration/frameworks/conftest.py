import pytest

FRAMEWORKS = "support.with_transformers", "support.with_lightning", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"


@pytest.fixture
def make_cluster(make_cluster):
    """Its processes have the frameworks imported already."""
    return lambda **options: make_cluster(**options, preload=FRAMEWORKS)


@pytest.fixture
def alone(make_cluster, device):
    """For the stock framework's run."""
    return make_cluster(device=device)
