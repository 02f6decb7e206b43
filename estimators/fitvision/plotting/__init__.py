"""Pictures of a model and its data, in the manner of scikit-learn's Display classes.

They need matplotlib, which is imported when something is drawn.
"""

from fitvision.plotting.activation import ActivationMapDisplay
from fitvision.plotting.curves import HistoryDisplay
from fitvision.plotting.samples import AugmentationDisplay, MistakesDisplay

__all__ = ["ActivationMapDisplay", "AugmentationDisplay", "HistoryDisplay", "MistakesDisplay"]
