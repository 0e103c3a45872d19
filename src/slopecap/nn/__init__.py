"""The PyTorch interface."""
