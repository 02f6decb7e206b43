"""The built-in networks. Each maps tensors to tensors, and is rebuilt from a small description."""

from fitvision.nets.built_in import Architecture, BuiltIn, build

__all__ = ["Architecture", "BuiltIn", "build"]
