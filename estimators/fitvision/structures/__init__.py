"""The types that data sources, tasks and the loop pass to each other."""

from fitvision.structures.batch import Batch
from fitvision.structures.instances import Instances
from fitvision.structures.protocols import BatchSource

__all__ = ["Batch", "BatchSource", "Instances"]
