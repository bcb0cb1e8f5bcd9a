"""Lightning on workers that come and go: `Trainer(strategy=ElasticStrategy())`. See docs/frameworks.md."""

from elf.lightning._strategy import ElasticStrategy

__all__ = ["ElasticStrategy"]
