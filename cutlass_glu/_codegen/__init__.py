"""Generates the library's kernel instances and epilogue visitors. Nothing here imports torch."""
