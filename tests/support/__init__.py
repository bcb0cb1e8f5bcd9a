"""What the tests share: real processes, scripted faults, and plain PyTorch to compare with."""
