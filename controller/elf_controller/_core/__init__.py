"""The controller's state machine, with no I/O, thread or clock."""
