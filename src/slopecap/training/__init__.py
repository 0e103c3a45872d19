"""The training loop, its tasks, and the run folder that it keeps."""
