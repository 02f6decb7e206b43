"""Photos from files beside skorch: time to accuracy, prediction speed and streaming memory."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader
from torchvision import transforms

import trashnet_split
from accounting import accounted
from common import (
    DEVICE,
    OURS,
    alone,
    finish_imports,
    memory_mib,
    record,
    report,
    report_machine,
    timed,
)
from fitvision import Classifier
from fitvision.datasets import XYDataset, load_image_folder

RESNET, SIZE = "resnet18.a1_in1k", 160
TO_TENSOR = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
TRAINING = [transforms.RandomResizedCrop(SIZE, (0.6, 1)), transforms.RandomHorizontalFlip()]
TESTING = [transforms.Resize((SIZE, SIZE))]


class Files(XYDataset):
    """What a torch user would write: open, transform, and give (image, label)."""

    def __init__(self, paths: Any, labels: Any, steps: list[Any]) -> None:
        super().__init__(paths, labels, transforms.Compose([Image.open, *steps, *TO_TENSOR]))

    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index)[:2]


def splits(data: Path, n: int | None) -> tuple[np.ndarray, ...]:
    X, y, X_test, y_test = trashnet_split.split(data)
    if n is not None:
        X, _, y, _ = train_test_split(X, y, train_size=n, stratify=y, random_state=0)
    return X, y, X_test, y_test


def with_skorch(data: Path, n: int | None, seed: int) -> dict[str, float]:
    from skorch import NeuralNetClassifier

    X, y, X_test, y_test = splits(data, n)
    classes, indices = np.unique(y, return_inverse=True)
    finish_imports()
    torch.manual_seed(seed)
    net = NeuralNetClassifier(
        timm.create_model(RESNET, pretrained=True, num_classes=len(classes)),
        criterion=torch.nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=1e-3,
        batch_size=32,
        max_epochs=5,
        iterator_train__shuffle=True,
        train_split=None,
        device=DEVICE,
        verbose=0,
    )
    started = time.process_time()
    seconds = timed(net.fit, Files(X, indices, TRAINING), indices)
    fitted = time.process_time()
    predicted = net.predict(Files(X_test, np.zeros(len(X_test), int), TESTING))
    cpu = {"fit_cpu": fitted - started, "predict_cpu": time.process_time() - fitted}
    return {"seconds": seconds, "score": float(np.mean(classes[predicted] == y_test)), **cpu}


def with_fitvision(data: Path, n: int | None, max_time: float, seed: int) -> dict[str, Any]:
    X, y, X_test, y_test = splits(data, n)
    clf = Classifier(max_time=max_time, random_state=seed, **OURS)
    return {**accounted(clf, X, y), "score": clf.score(X_test, y_test), "size": clf.image_size_}


def plain_prediction(paths: np.ndarray, workers: int) -> float:
    net = timm.create_model(RESNET, pretrained=True, num_classes=6).eval()
    loader = DataLoader(Files(paths, paths, TESTING), batch_size=32, num_workers=workers)
    torch.multiprocessing.set_start_method("fork", force=True)
    started = time.perf_counter()
    with torch.inference_mode():
        torch.cat([net(images).argmax(1) for images, _ in loader])
    return len(paths) / (time.perf_counter() - started)


def our_prediction(paths: np.ndarray) -> float:
    clf = Classifier(RESNET, image_size=SIZE, freeze=True, epochs=1, device="cpu", verbose=0)
    clf.fit(paths[:6], range(6))
    return len(paths) / timed(clf.predict, paths)


def prediction(name: str, paths: np.ndarray) -> None:
    plain = max(alone(plain_prediction, paths, workers) for workers in (0, 2))
    ours = alone(our_prediction, paths)
    report(f"predict on {name}", plain_per_second=plain, per_second=ours, speed_up=ours / plain)
    for side, rate in {"plain loop": plain, "fitvision": ours}.items():
        record(f"Predicting {name}", side, {"images/s": rate})


def enlarged(paths: np.ndarray, folder: str) -> np.ndarray:
    """Write the photos again at a phone camera's 12 megapixels."""
    copies = [f"{folder}/{index}.jpg" for index in range(len(paths))]
    for path, copy in zip(paths, copies, strict=True):
        Image.open(path).resize((4000, 3000)).save(copy, quality=90)
    return np.array(copies, dtype=object)


def streaming_memory(data: Path, n: int) -> dict[str, float]:
    X, y = (np.resize(part, n) for part in load_image_folder(data / "train"))
    finish_imports()
    before = memory_mib("VmRSS")
    settings = {"image_size": 64, "memory_limit": 0, "batch_size": 64, "epochs": 1, "workers": 1}
    Classifier("cnn", device="cpu", verbose=0, **settings).fit(X, y)
    return {"peak_mib": memory_mib("VmHWM"), "mib_above_imports": memory_mib("VmHWM") - before}


def main() -> None:
    parts = ["few", "predict", "streaming"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/<class> and val/<class>")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    report_machine()
    if "few" in args.only:
        report("200 photos, skorch", **(theirs := alone(with_skorch, args.data, 200, 0)))
        report("200 photos", **alone(with_fitvision, args.data, 200, theirs["seconds"] / 3, 0))
    if "predict" in args.only:
        paths = load_image_folder(args.data / "val")[0]
        prediction(f"{len(paths)} photos", paths)
        with tempfile.TemporaryDirectory() as folder:
            prediction("12-megapixel photos", enlarged(paths[::8], folder))
    if "streaming" in args.only:
        for n in (2_000, 20_000):
            report(f"streaming {n} photos", **alone(streaming_memory, args.data, n))


if __name__ == "__main__":
    main()
