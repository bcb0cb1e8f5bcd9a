"""Settings, signals, seeds, files, serialization and the GPU."""
