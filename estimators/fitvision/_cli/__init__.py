"""The ``fitvision`` command."""
