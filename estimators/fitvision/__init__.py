"""scikit-learn for deep vision."""

from fitvision._estimators.classifier import Classifier
from fitvision._estimators.detector import Detector, Segmenter
from fitvision._estimators.embedder import Embedder
from fitvision._estimators.pose_estimator import PoseEstimator
from fitvision._estimators.recalibration import precise_bn
from fitvision._estimators.regressor import Regressor
from fitvision._loading import load
from fitvision._version import __version__
from fitvision.basic_model import BasicModel
from fitvision.engine.callbacks import Callback
from fitvision.structures import Instances
from fitvision.yolo import YOLO

__all__ = [
    "YOLO",
    "BasicModel",
    "Callback",
    "Classifier",
    "Detector",
    "Embedder",
    "Instances",
    "PoseEstimator",
    "Regressor",
    "Segmenter",
    "__version__",
    "load",
    "precise_bn",
]
