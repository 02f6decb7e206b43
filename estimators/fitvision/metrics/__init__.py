"""Scores of predicted objects."""

from fitvision.metrics.coco import evaluate_objects
from fitvision.metrics.scorers import ap_scorer

__all__ = ["ap_scorer", "evaluate_objects"]
