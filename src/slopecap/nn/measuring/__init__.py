"""Bounds on a PyTorch model: its graph is captured, translated and handed to `bounds`."""
