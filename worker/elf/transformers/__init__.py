"""The Trainer of Transformers, and subclasses such as TRL's, on workers that come and go. See docs/frameworks.md."""

from elf.transformers._trainer import Trainer, elastic

__all__ = ["Trainer", "elastic"]
