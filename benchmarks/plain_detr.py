"""COCO-trained DETR, fine-tuned by a plain transformers loop: the pretrained peer for boxes.

python benchmarks/plain_detr.py DATA/raccoon --epochs 10

The seconds are process time. The predictions are scored by pycocotools.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from common import record, report, report_machine
from fitvision import Instances
from fitvision.datasets import load_dataset

NAME, BATCH, RATE = "facebook/detr-resnet-50", 4, 1e-4
LIKE = "cat"  # the class of COCO whose output the new classes start from
SIZE = {"max_height": 400, "max_width": 400}
_SLOW_FROM = 0.8  # of the steps, after which the rates are a tenth


def _sample(path: str, objects: Instances, classes: list[Any], flip: bool) -> tuple[Any, Any]:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    boxes = np.hstack([objects.boxes[:, :2], objects.boxes[:, 2:] - objects.boxes[:, :2]])
    if flip:
        image, boxes[:, 0] = ImageOps.mirror(image), image.width - objects.boxes[:, 2]
    annotations = [
        {"bbox": box, "category_id": classes.index(label), "area": box[2] * box[3], "iscrowd": 0}
        for box, label in zip(boxes.tolist(), objects.labels.tolist(), strict=True)
    ]
    return image, {"image_id": 0, "annotations": annotations}


def train(
    X: Sequence[str], y: Sequence[Instances], classes: list[Any], epochs: int, seed: int = 0
) -> tuple[Callable[[str], dict[str, torch.Tensor]], float]:
    """Give a function from a path to its boxes, labels and scores, and the seconds taken."""
    from transformers import DetrForObjectDetection, DetrImageProcessor

    torch.manual_seed(seed)
    rng, processor = np.random.default_rng(seed), DetrImageProcessor(size=SIZE)
    net = DetrForObjectDetection.from_pretrained(
        NAME, num_labels=len(classes), ignore_mismatched_sizes=True
    )
    # A class layer that starts anew learns next to nothing in a few epochs.
    coco = DetrForObjectDetection.from_pretrained(NAME)
    kept = [coco.config.label2id[LIKE]] * len(classes) + [-1]  # the last is "no object"
    layer = coco.class_labels_classifier.state_dict()
    net.class_labels_classifier.load_state_dict({name: v[kept] for name, v in layer.items()})
    backbone = [p for name, p in net.named_parameters() if "backbone" in name]
    rest = [p for name, p in net.named_parameters() if "backbone" not in name]
    groups = [{"params": rest, "lr": RATE}, {"params": backbone, "lr": RATE / 10}]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)
    net.train().to(memory_format=torch.channels_last)
    started = time.process_time()
    order = np.concatenate([rng.permutation(len(X)) for _ in range(epochs)])
    for start in range(0, len(order), BATCH):
        rows, used = order[start : start + BATCH], start / len(order)
        samples = [_sample(X[row], y[row], classes, rng.random() < 0.5) for row in rows]
        inputs = processor([image for image, _ in samples], return_tensors="pt")
        # One at a time: a batch's boxes would be shares of its padded size, and DETR's are not.
        labels = [processor(*sample, return_tensors="pt")["labels"][0] for sample in samples]
        for group, rate in zip(optimizer.param_groups, (RATE, RATE / 10), strict=True):
            group["lr"] = rate if used < _SLOW_FROM else rate / 10
        optimizer.zero_grad()
        net(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()

    @torch.no_grad()
    def predict(path: str) -> dict[str, torch.Tensor]:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        outputs = net.eval()(**processor(image, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, 0.001, [image.size[::-1]])[0]

    return predict, time.process_time() - started


def coco_figures(
    y: Sequence[Instances], found: Sequence[dict[str, torch.Tensor]], classes: list[Any]
) -> dict[str, float]:
    """Give pycocotools' box AP and AP50."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entry(image: int, label: int, box: list[float]) -> dict[str, Any]:
        width, height = box[2] - box[0], box[3] - box[1]
        bbox = [*box[:2], width, height]
        return {"image_id": image, "category_id": label, "bbox": bbox, "area": width * height}

    truth = [
        entry(image, classes.index(label), box)
        for image, objects in enumerate(y)
        for label, box in zip(objects.labels.tolist(), objects.boxes.tolist(), strict=True)
    ]
    results = [
        {**entry(image, int(label), box.tolist()), "score": float(score)}
        for image, own in enumerate(found)
        for label, box, score in zip(own["labels"], own["boxes"], own["scores"], strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        known = COCO()
        known.dataset = {
            "images": [{"id": image} for image in range(len(y))],
            "categories": [{"id": label} for label in range(len(classes))],
            "annotations": [{**one, "id": i, "iscrowd": 0} for i, one in enumerate(truth, 1)],
        }
        known.createIndex()
        evaluation = COCOeval(known, known.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"AP": float(evaluation.stats[0]), "AP50": float(evaluation.stats[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the raccoon set")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (X, y), (X_test, y_test) = (load_dataset(args.data, split) for split in ("train", "test"))
    classes = sorted({label for objects in y for label in objects.labels.tolist()})
    report_machine("transformers")
    predict, seconds = train(X, y, classes, args.epochs, args.seed)
    started = time.process_time()
    found = [predict(path) for path in X_test]
    each = 1000 * (time.process_time() - started) / len(X_test)
    figures = coco_figures(y_test, found, classes)
    row = {"box AP": figures["AP"], "predict ms": each, "seconds": seconds}
    report("plain DETR", epochs=args.epochs, AP50=figures["AP50"], **row)
    record("Raccoons", "DETR in a plain loop", row, cpu_time=True)


if __name__ == "__main__":
    main()
