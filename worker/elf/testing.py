"""Scripted failures, for testing your own recovery code."""

from elf._comm.faults import FaultPlan

__all__ = ["FaultPlan"]
