"""Settings and recipes as data. Nothing here imports torch, so that help is instant."""
