"""Pictures of a model and its data, in the manner of scikit-learn's Display classes.

The displays need matplotlib, which is imported when something is drawn.
"""

from fitvision.plotting.activation import ActivationMapDisplay
from fitvision.plotting.curves import HistoryDisplay
from fitvision.plotting.drawing import draw_objects
from fitvision.plotting.objects import ObjectsDisplay, PrecisionRecallDisplay
from fitvision.plotting.retrieval import CMCDisplay, MatchesDisplay
from fitvision.plotting.samples import AugmentationDisplay, MistakesDisplay

__all__ = [
    "ActivationMapDisplay",
    "AugmentationDisplay",
    "CMCDisplay",
    "HistoryDisplay",
    "MatchesDisplay",
    "MistakesDisplay",
    "ObjectsDisplay",
    "PrecisionRecallDisplay",
    "draw_objects",
]
