"""Which samples make up a step, and loading them. A new source of batches goes here."""
