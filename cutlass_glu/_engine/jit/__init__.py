"""Compiles the kernels of users' gates at first use, and caches them."""
