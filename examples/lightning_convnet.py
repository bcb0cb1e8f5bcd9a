"""A convolutional classifier of handwritten digits, with Lightning. The digits come with `scikit-learn`.

    elf run -n 2 examples/lightning_convnet.py

Only `strategy=` differs from the stock script.
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from convnet import HELD_OUT, block
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from elf.lightning import ElasticStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(128, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]), prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy.update(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", default="digits", help="the folder for the log and the best checkpoint")
    parser.add_argument("--no-shuffle", action="store_true")
    args = parser.parse_args()

    lightning.seed_everything(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16, dtype=torch.get_default_dtype()), torch.tensor(digits.target)
    training = DataLoader(TensorDataset(images[HELD_OUT:, None], labels[HELD_OUT:]), 32, shuffle=not args.no_shuffle)
    held_out = DataLoader(TensorDataset(images[:HELD_OUT, None], labels[:HELD_OUT]), 120)

    trainer = lightning.Trainer(
        strategy=ElasticStrategy(),
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        logger=CSVLogger(args.output),
        log_every_n_steps=5,
        callbacks=[ModelCheckpoint(monitor="accuracy", mode="max"), EarlyStopping("accuracy", mode="max")],
    )
    trainer.fit(Classifier(), training, held_out)


if __name__ == "__main__":
    main()
