"""`Trainer`: the two loops that users write, and the step engine under them."""
