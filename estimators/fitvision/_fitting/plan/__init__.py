"""The plan of a fit: what "auto" stands for, given the data, the device and ``max_time``."""
