"""Modules, `patch` and the torch.compile backend: the ways to use the op without calling it."""
