"""The worker's state machine, with no I/O, thread or clock."""
