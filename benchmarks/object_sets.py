"""The three labelled sets of the object benchmarks, and Ultralytics trained on them."""

from __future__ import annotations

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fitvision import Instances
from fitvision.datasets import load_coco, load_voc, load_yolo, write_yolo

SIZE, BATCH = 320, 16


class Workload(NamedTuple):
    """A data set, what is scored on it, and how the peer trains."""

    name: str
    kind: str
    peer_model: str
    peer_epochs: int

    def read(self, data: Path, split: str) -> tuple[Any, Any]:
        """Read "train" or "val"."""
        folder = data / self.name
        if self.name == "bccd":
            return load_voc(folder, split)
        if self.name == "facades":
            part = "train" if split == "train" else "valid"
            return load_coco(folder / part / "_annotations.coco.json")
        return load_yolo(folder / "data.yaml", split)


WORKLOADS = {
    "bccd": Workload("bccd", "bbox", "yolov8n.yaml", 40),
    "facades": Workload("facades", "segm", "yolov8n-seg.yaml", 30),
    "glue-tubes": Workload("glue-tubes", "keypoints", "yolov8n-pose.yaml", 60),
}


def peer_class(work: Path) -> Any:
    """Import Ultralytics' YOLO, kept offline and on as many threads as this process has."""
    import matplotlib

    settings_dir = work / "settings" / "Ultralytics"
    settings_dir.mkdir(parents=True, exist_ok=True)
    font = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    shutil.copy(font, settings_dir / "Arial.ttf")  # or it would download one
    threads = torch.get_num_threads()
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=str(settings_dir.parent),
        OMP_NUM_THREADS=str(threads),
    )
    import ultralytics
    import ultralytics.utils.torch_utils

    ultralytics.settings.update(sync=False)
    ultralytics.utils.torch_utils.NUM_THREADS = threads
    return ultralytics.YOLO


def as_instances(result: Any) -> Instances:
    """Turn one of the peer's results into ours."""
    return Instances(
        result.boxes.xyxy,
        [result.names[int(index)] for index in result.boxes.cls],
        scores=result.boxes.conf,
        masks=None if result.masks is None else result.masks.data,
        keypoints=None if result.keypoints is None else result.keypoints.data,
        image_size=result.orig_shape,
    )


def train_peer(load: Workload, data: Path, work: Path, seed: int = 0) -> dict[str, Any]:
    """Train Ultralytics once for a work folder. Give its times and where its weights are."""
    folder = work / load.name
    result = folder / "peer.json"
    if result.exists():
        return json.loads(result.read_text())
    model = peer_class(work)(load.peer_model)
    X, y = load.read(data, "train")
    write_yolo(X, y, folder / "data", "train")
    write_yolo(X[:2], y[:2], folder / "data", "val")  # it validates once, whatever it is told
    marks: list[float] = []
    for event in ("on_train_epoch_start", "on_train_epoch_end"):
        model.add_callback(event, lambda _: marks.append(time.perf_counter()))
    started = time.perf_counter()
    model.train(
        data=str(folder / "data" / "data.yaml"),
        epochs=load.peer_epochs,
        imgsz=SIZE,
        batch=BATCH,
        nbs=BATCH,
        cache="ram",
        val=False,
        plots=False,
        pretrained=False,
        seed=seed,
        project=str(folder),
        name="peer",
        exist_ok=True,
    )
    figures = {
        "seconds": time.perf_counter() - started,
        "images_per_second": len(X) * load.peer_epochs / (sum(marks[1::2]) - sum(marks[::2])),
        "threads": torch.get_num_threads(),
        "weights": str(folder / "peer" / "weights" / "last.pt"),
    }
    result.write_text(json.dumps(figures))
    return figures
