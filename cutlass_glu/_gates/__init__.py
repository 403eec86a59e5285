"""Users' own gates: from a Python function to a `Program`."""
