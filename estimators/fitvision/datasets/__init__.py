"""Readers that give ``(X, y)``, and the pieces of a DataLoader pipeline."""

from fitvision.datasets.csv_files import load_csv
from fitvision.datasets.errors import UnreadableImageError
from fitvision.datasets.folders import load_image_folder
from fitvision.datasets.idx import load_idx
from fitvision.datasets.torch_datasets import from_dataset
from fitvision.datasets.xy import XYDataset, alignCollate, resizeNormalize

__all__ = [
    "UnreadableImageError",
    "XYDataset",
    "alignCollate",
    "from_dataset",
    "load_csv",
    "load_idx",
    "load_image_folder",
    "resizeNormalize",
]
