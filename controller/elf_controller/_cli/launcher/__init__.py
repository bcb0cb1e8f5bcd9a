"""What `elf run` does: places workers on this host, starts them, and looks after them until the job ends."""
