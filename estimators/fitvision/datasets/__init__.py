"""Readers that give ``(X, y)``, and the pieces of a DataLoader pipeline."""

from fitvision.datasets.coco import load_coco
from fitvision.datasets.coco_writer import write_coco
from fitvision.datasets.csv_files import load_csv
from fitvision.datasets.errors import UnreadableImageError
from fitvision.datasets.folders import load_image_folder
from fitvision.datasets.identities import load_market, load_partial_reid
from fitvision.datasets.idx import load_idx
from fitvision.datasets.shapes import make_shapes
from fitvision.datasets.torch_datasets import from_dataset
from fitvision.datasets.voc import load_voc
from fitvision.datasets.xy import XYDataset, alignCollate, resizeNormalize
from fitvision.datasets.yolo import load_yolo
from fitvision.datasets.yolo_writer import write_yolo

__all__ = [
    "UnreadableImageError",
    "XYDataset",
    "alignCollate",
    "from_dataset",
    "load_coco",
    "load_csv",
    "load_idx",
    "load_image_folder",
    "load_market",
    "load_partial_reid",
    "load_voc",
    "load_yolo",
    "make_shapes",
    "resizeNormalize",
    "write_coco",
    "write_yolo",
]
