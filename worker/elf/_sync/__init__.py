"""Summing a step's results over the members. A new reducer of gradients goes here."""
