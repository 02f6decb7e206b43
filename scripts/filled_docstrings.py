"""Gives the manual the estimators' docstrings as they are once their shared parts are filled in."""

import inspect
from typing import Any

import griffe


class FilledDocstrings(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **others: Any) -> None:
        if cls.docstring and "{attributes}" in cls.docstring.value:
            cls.docstring.value = inspect.cleandoc(griffe.dynamic_import(cls.path).__doc__)
