"""Searching parameters for the price of a few fits."""

from fitvision.model_selection.search import StackedSearchCV

__all__ = ["StackedSearchCV"]
