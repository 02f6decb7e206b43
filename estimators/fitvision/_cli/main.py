"""The command's arguments and its errors. Nothing heavy is imported until a command runs."""

from __future__ import annotations

import argparse
import pkgutil
import sys
import warnings
from collections.abc import Sequence

from fitvision._registry import LABELLED_TASKS
from fitvision._version import __version__

_FORESEEN = (ValueError, TypeError, OSError, ImportError, RuntimeError)  # whose message is enough
LABEL_FORMATS = ("csv", "coco", "yolo", "voc", "labelme", "labelstudio", "dota", "geojson")
# Each command is the function of its name, in the module of its name or in this one.
_MODULES = {"inspect": "inspecting", "export": "predict"}
_EXAMPLES = {
    "inspect": """examples:
  fitvision inspect photos
  fitvision inspect cones/data.yaml --output cones.png
  fitvision inspect labels.csv label=breed images=photos

keys: val_data, test_data, task, output_dir, and the options of load_dataset (format, images,
label, encoding, ...)""",
    "train": f"""examples:
  fitvision train data=photos output_dir=runs/photos
  fitvision train task=detect data=cones/data.yaml max_time=600
  fitvision train data=cones model=fast teacher=auto unlabelled_data=street.mp4
  fitvision train --config-file run.yaml --num-gpus 2 SOLVER.BASE_LR 0.001
  fitvision train --resume output_dir=runs/photos
  fitvision train --eval-only output_dir=runs/photos

keys: task ({", ".join(LABELLED_TASKS)}), data, val_data,
test_data, unlabelled_data, output_dir, weights, tensorboard, mlflow, the options of load_dataset
(format, images, label, encoding, ...), and any parameter of the task's estimator""",
    "compare": """examples:
  fitvision compare runs/first runs/longer runs/fast
  fitvision compare runs/first my_model --data more_photos""",
    "label": """examples:
  fitvision label photos --text raccoon,dog
  fitvision label photos
  fitvision label photos --classes crack,rust --format labelstudio task=segment
  fitvision label photos --accept IMG_7.jpg rounds/2

keys: task (classify, detect, segment, obb, pose or semantic), and any parameter of the task's
estimator. Later rounds remember them, and --text, --classes and --format.""",
    "audit": """examples:
  fitvision audit data=photos
  fitvision audit data=cones/data.yaml max_time=120 output_dir=runs/cones
  fitvision audit data=photos test_data=more_photos --cv 0

keys: data, val_data, test_data, task, output_dir, the options of load_dataset, and any
parameter of the task's estimator, which is cross-validated to check the labels""",
    "predict": """examples:
  fitvision predict runs/photos new/ --output predictions.csv
  fitvision predict runs/cones a.jpg b.jpg --output found.json --set conf=0.5
  fitvision predict runs/cones "new/*.jpg" --output drawn/
  fitvision predict runs/cones new/ --output prelabels/ --format labelme
  fitvision predict cones.onnx new/ --output found.csv --set n_threads=2
  fitvision predict runs/cones street.mp4 --output marked.mp4 --frame-stride 2""",
    "track": """examples:
  fitvision track runs/cars street.mp4 --line 0,400,1280,400 --output tracks.csv
  fitvision track cars.onnx street.mp4 --zone 100,450,500,450,300,700 --output marked.mp4
  fitvision track cars.onnx rtsp://camera.local/stream --line 640,720,640,0 --anchor bottom

A line that is drawn from left to right counts downward crossings as forward.""",
    "export": """examples:
  fitvision export runs/photos --output model.onnx
  fitvision export runs/cones --output model.onnx --end-to-end --set conf=0.5
  fitvision export runs/photos --output model.pt2""",
}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _pixel_size(text: str) -> str | float | list[float]:
    try:
        sides = [] if text == "auto" else [float(side) for side in text.split("x", 1)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0.5, 0.5x0.25 or auto") from None
    return sides[0] if len(sides) == 1 else sides or text


def _add_tracking(track: argparse.ArgumentParser) -> None:
    add = track.add_argument
    add(
        "source",
        metavar="VIDEO",
        help="a video, a folder of frames, a camera's number or an address",
    )
    for flag, metavar, purpose in (
        ("--line", "X1,Y1,X2,Y2", "count the crossings of a line, in pixels"),
        ("--zone", "X1,Y1,X2,Y2,X3,Y3,...", "count the objects in a polygon"),
        ("--output", "FILE", ".csv, .txt (MOTChallenge) or a video"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{purpose}; may be repeated")
    add("--anchor", choices=("centre", "bottom"), default="centre", help="the box's point to count")
    add("--frame-stride", type=_count, default=1, metavar="N", help="use every Nth frame")
    add("--frame-rate", type=float, default=25.0, metavar="FPS", help="of a folder of frames")


def _add_labelling(label: argparse.ArgumentParser) -> None:
    add = label.add_argument
    add("folder", metavar="FOLDER", help="the images; the rounds are written to FOLDER/rounds")
    add("opts", nargs="*", metavar="key=value", help="the task, and the estimator's parameters")
    for flag, purpose in (
        ("--text", "draft by these words; NAME=DESCRIPTION describes a class, and '' forgets them"),
        ("--classes", "classes for the tool to offer"),
    ):
        add(flag, action="append", default=[], metavar="NAME,...", help=purpose)
    add("--format", choices=("labelme", "labelstudio", "coco"), help="by default labelme")
    add("-n", "--images", type=_count, default=20, metavar="N", help="images to draft (20)")
    held_out = "further random images without a draft, for the score (a quarter as many)"
    add("--held-out", type=_count, metavar="N", help=held_out)
    add("--more", action="store_true", help="add a round although the last one is untouched")
    add("--refresh", action="store_true", help="draft the untouched files anew")
    add("--accept", nargs="+", metavar="IMAGE", help="accept these images' or folders' drafts")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    firsts = "\n".join(text.splitlines()[1] for text in _EXAMPLES.values())
    parser = argparse.ArgumentParser(
        "fitvision",
        description="Train, evaluate, run and export vision models, and check their data.",
        epilog=f"examples:\n{firsts}\n\n`fitvision COMMAND --help` has more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fitvision {__version__}")
    parser.add_argument("--debug", action="store_true", help="show an error's traceback")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_EXAMPLES[name],
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        added.add_argument("--debug", action="store_true", help="show an error's traceback")
        return added

    inspect = command("inspect", "say how a data set is read, and draw samples with their labels")
    add = inspect.add_argument
    add("--config-file", metavar="F", help="a YAML file of keys, as for train")
    add("--output", metavar="FILE", help=".jpg or .png; by default runs/inspect/samples.jpg")
    add("opts", nargs="*", metavar="DATA key=value", help="a folder or a file, and any settings")

    train = command("train", "train or evaluate a model")
    add = train.add_argument
    add("--config-file", metavar="F", help="a YAML file of keys; _BASE_ names one to inherit from")
    add("--eval-only", action="store_true", help="evaluate weights=, or the model in output_dir")
    add("--resume", action="store_true", help="continue the run in output_dir, or start it")
    add("--overwrite", action="store_true", help="replace the run, or files by its names")
    add("--num-gpus", type=_count, default=1, metavar="N", help="processes on each machine")
    add(
        "--num-machines", type=_count, default=1, metavar="M", help="machines that run this command"
    )
    add("--machine-rank", type=_count, default=0, metavar="R", help="this machine's number, from 0")
    add("--dist-url", default="auto", metavar="U", help="tcp://HOST:PORT of machine 0")

    add = command("compare", "score runs on the same images, each beside the first").add_argument
    add("runs", nargs="+", metavar="RUN", help="an output_dir, or a saved model")
    add("--data", metavar="PATH", help="by default, what the first run was scored on")

    _add_labelling(command("label", "choose images, and draft their labels for you to correct"))

    audit = command("audit", "find wrong labels, duplicates and outliers in a data set")
    add = audit.add_argument
    add("--config-file", metavar="F", help="a YAML file of keys, as for train")
    folds = "cross-validation folds; 0 skips the labels"
    add("--cv", type=_count, default=5, metavar="N", help=folds)
    overrides = "settings that override the file"
    for each in (train, audit):
        each.add_argument("opts", nargs="*", metavar="KEY VALUE | key=value", help=overrides)

    predict = command("predict", "run a saved model on new images or videos")
    track = command("track", "follow the objects in a video, and count them")
    export = command("export", "export a saved model to ONNX or torch.export")
    models = "a saved model, an output_dir, a published detector, or to run, an end-to-end .onnx"
    for each in (predict, track, export):
        each.add_argument("model_dir", metavar="MODEL_DIR", help=models)
    add = predict.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="images, videos, folders, globs; a CSV or .npy")
    outputs = ".csv, .json (COCO), .geojson, .tif (a label map), or a video or a folder to draw in"
    add("--output", required=True, metavar="FILE", help=outputs)
    add("--frame-stride", type=_count, default=1, metavar="N", help="use every Nth frame")
    add("--format", choices=LABEL_FORMATS, help="write the predictions as label files")
    add("--split", metavar="NAME", help="the labels' split, for yolo and voc")
    sizes = "measure objects in your own unit: a pixel's side, HEIGHTxWIDTH or auto (metres)"
    add("--pixel-size", type=_pixel_size, metavar="SIZE", help=sizes)
    _add_tracking(track)
    add = export.add_argument
    add("--output", required=True, metavar="FILE", help=".onnx, or .pt2")
    add("--end-to-end", action="store_true", help="take an image of any size; give final results")
    add("--precision", choices=("float32", "int8"), default="float32", help="int8 is smaller")
    changes = "change one of the model's prediction parameters, such as conf or batch_size"
    for each in (predict, track, export):
        each.add_argument("--set", action="append", default=[], metavar="key=value", help=changes)
    replaces = "replace files that are not fitvision's own unchanged output"
    for each in (inspect, audit, predict, track, export):
        each.add_argument("--overwrite", action="store_true", help=replaces)
    return parser, commands.choices


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    place = 1 if words[:1] == ["--debug"] else 0
    if not words[place:] or words[place] not in commands:
        return parser.parse_args(words)
    # Intermixed, so that a flag may follow the overrides.
    command = commands[words[place]]
    args, others = command.parse_known_intermixed_args([*words[:place], *words[place + 1 :]])
    if others:
        hint = ". Write settings without dashes, as in data=photos epochs=10"
        command.error(f"unrecognized arguments: {' '.join(others)}{hint if 'opts' in args else ''}")
    args.command = words[place]
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    with warnings.catch_warnings():
        if not args.debug:
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
        try:
            module = _MODULES.get(args.command, args.command)
            pkgutil.resolve_name(f"fitvision._cli.{module}:{args.command}")(args)
        except KeyboardInterrupt:
            hint = " Add --resume to go on from the last checkpoint."
            print("Interrupted." + (hint if args.command == "train" else ""), file=sys.stderr)
            return 130
        except Exception as error:
            if args.debug:
                raise
            foreseen = isinstance(error, _FORESEEN)
            message = error if foreseen else f"{error!r}. Add --debug for the traceback."
            print(f"fitvision: error: {message}", file=sys.stderr)
            return 1
    return 0
