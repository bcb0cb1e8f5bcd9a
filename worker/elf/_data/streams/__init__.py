"""Batches from data that has no index. docs/design.md, under "Streams", says how the parts fit together."""
