"""Draw the README's picture: a result of each task, on pictures that were not trained on.

The models of objects are those that the suite left in its work folder. The other two train here.
"""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import photos
from common import OURS, report
from fitvision import Classifier, ReIdentifier, load
from fitvision.plotting import draw_objects
from object_sets import WORKLOADS

_RIGHT, _WRONG = "#009e73", "#d55e00"


def omniglot(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read a zip of <alphabet>/<character>/<drawing>, shrunk to 32 pixels."""
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.endswith(".png")]
        X = [Image.open(archive.open(name)).convert("L").resize((32, 32)) for name in names]
    return np.array(X), np.array(["/".join(name.split("/")[1:3]) for name in names])


def matches(folder: Path) -> Image.Image:
    """Lay out four queries from unseen alphabets, each before its three nearest drawings."""
    (X, y), (new, labels) = (omniglot(folder / f"images_background_small{n}.zip") for n in (1, 2))
    alphabets = [[name.split("/")[0] for name in names] for names in (y, labels)]
    unseen = ~np.isin(alphabets[1], alphabets[0])
    new, labels = new[unseen], labels[unseen]
    reid = ReIdentifier("cnn", epochs=10, random_state=0, **OURS).fit(X, y)
    report("omniglot, unseen alphabets", **reid.evaluate(new, labels))
    queries, sheet = (
        np.linspace(0, len(new) - 1, 4).astype(int),
        Image.new("RGB", (320, 320), "white"),
    )
    for row, places in enumerate(reid.set_gallery(new, labels).kneighbors(new[queries], 4)[1]):
        for column, place in enumerate(places):
            colour = _RIGHT if labels[place] == labels[places[0]] else _WRONG
            tile = Image.fromarray(new[place]).convert("RGB").resize((70, 70))
            sheet.paste(
                ImageOps.expand(tile, 3, colour if column else "black"), (80 * column, 80 * row)
            )
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("datasets"))
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--output", type=Path, default=Path("docs/images/tasks.jpg"))
    args = parser.parse_args()
    X, y, X_test, _ = photos.splits(args.data / "trashnet", 120)
    label = Classifier(random_state=0, **OURS).fit(X, y).predict(X_test[100:101])[0]
    panels = {f"Classifier: {label}": Image.open(X_test[100])}
    for name, workload in WORKLOADS.items():
        model, path = (
            load(args.work / name / "defaults", conf=0.35, iou=0.5),
            workload.read(args.data, "val")[0][3],
        )
        panels[type(model).__name__] = draw_objects(
            path, model.predict([path])[0], side=400, labels=name == "bccd"
        )
    panels["ReIdentifier: query, matches"] = matches(args.data / "omniglot")
    ratios = [picture.width / picture.height for picture in panels.values()]
    figure = Figure((2.1 * sum(ratios), 2.35), layout="constrained")
    for axes, (title, picture) in zip(
        figure.subplots(1, 5, width_ratios=ratios), panels.items(), strict=True
    ):
        axes.imshow(picture)
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
