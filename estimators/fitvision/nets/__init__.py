"""The built-in networks. Each maps tensors to tensors, and is rebuilt from a small description."""

from fitvision.nets.building import build
from fitvision.nets.built_in import Architecture, BuiltIn

__all__ = ["Architecture", "BuiltIn", "build"]
