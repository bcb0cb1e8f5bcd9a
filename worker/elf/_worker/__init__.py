"""`Worker`: batches and collectives for any algorithm."""
