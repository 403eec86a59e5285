"""Reads Python functions without running them, and guards all that they read.

Only `with_torch` needs torch, so the rest can be tested on any version of Python.
"""
