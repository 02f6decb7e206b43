"""Recognising data sets, and the values that each format of objects gives."""

import json
import shutil
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import exports
from exports import BOXES, EXPORTS, image, images, write
from fitvision import Instances, datasets
from fitvision.datasets import load_dataset
from fitvision.metrics import evaluate_objects

pytestmark = pytest.mark.filterwarnings("error", "ignore:The VOC format has only boxes")


def assert_scene(X, y, n=2):
    assert [Path(x).stem for x in X] == [f"p{i}" for i in range(n)]
    assert all(Path(x).is_file() for x in X)
    for found in y:
        assert found.labels.tolist() == list(BOXES) and found.image_size == exports.SIZE
        np.testing.assert_allclose(found.boxes, list(BOXES.values()), atol=1e-4)


def noted(pattern, *args, **options):
    """Load a set that gives exactly one warning."""
    with pytest.warns(UserWarning, match=pattern) as caught:
        loaded = load_dataset(*args, **options)
    assert len(caught) == 1
    return loaded


@pytest.mark.parametrize("export", EXPORTS)
def test_every_format_gives_the_same_objects_also_inside_an_unpacked_archive(export, tmp_path):
    export(tmp_path / "export")
    write(tmp_path / "__MACOSX" / "export" / "._p0.json", "\0\5")
    write(tmp_path / "export" / "README.txt", "Two parts.\n")
    assert_scene(*load_dataset(tmp_path / "export"))
    assert_scene(*load_dataset(tmp_path))


@pytest.mark.parametrize(
    "export",
    [getattr(exports, n) for n in ("cvat", "via", "labelstudio", "coco", "darknet", "box_table")],
)
def test_the_label_file_may_be_named_and_its_images_lie_elsewhere(export, tmp_path):
    file = export(tmp_path / "export")
    assert_scene(*load_dataset(file))
    (tmp_path / "far").mkdir()
    for path in list(tmp_path.rglob("*.png")) if export is not exports.darknet else ():
        path.rename(tmp_path / "far" / path.name.upper())
    if export is not exports.darknet:
        X, y = load_dataset(file, images=tmp_path / "far")
        assert [Path(x).name for x in X] == ["P0.PNG", "P1.PNG"] and len(y[1]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("export", [e for e in EXPORTS if e is not exports.darknet])
def test_split_folders_are_splits_under_any_of_their_names(export, tmp_path):
    for n, name in enumerate(("Train", "valid", "test"), 2):
        export(tmp_path / name, n=n)
    assert_scene(*load_dataset(tmp_path), 2)
    for name in ("val", "valid", "validation"):
        X, y = load_dataset(tmp_path, name)
        assert_scene(X, y, 3)
        assert all("valid" in Path(x).parts for x in X)
    with pytest.raises(ValueError, match="split.*'tests'.*test"):
        load_dataset(tmp_path, "tests")


@pytest.mark.parametrize("export", EXPORTS)
def test_nothing_goes_missing(export, tmp_path):
    export(tmp_path, n=4)
    gone, cut = sorted(tmp_path.rglob("p[23].png"))
    gone.unlink()
    cut.write_bytes(b"\x89PNG")
    shutil.copy(cut.with_name("p0.png"), cut.with_name("camera.CR2"))
    with pytest.warns(UserWarning) as caught:
        assert_scene(*load_dataset(tmp_path))
    (message,) = (str(warning.message) for warning in caught)
    assert all(name in message for name in ("p2.", "p3.", "camera.CR2")), message


@pytest.mark.parametrize("export", EXPORTS)
def test_one_malformed_object_is_dropped_and_named(export, tmp_path):
    file = export(tmp_path)
    file = tmp_path / "obj_train_data/p1.txt" if export is exports.darknet else file
    number = {exports.yolo: "0.125", exports.darknet: "0.125", exports.labelstudio: "6.25"}
    head, _, tail = file.read_text().rpartition(number.get(export, "6"))
    if export in (exports.labelme, exports.coco, exports.imagefolder):
        head, _, tail = file.read_text().rpartition("4, 6")
        tail = f", 6{tail}"
    write(file, head + ('"x"' if ".json" in file.suffix else "x") + tail)
    _, y = noted(f"malformed \\(1\\): .*{file.name}", tmp_path)
    assert [found.labels.tolist() for found in y] == [["nut", "bolt"], ["nut"]]


@pytest.mark.slow
@pytest.mark.parametrize("export", [e for e in EXPORTS if e is not exports.darknet])
def test_labelled_images_in_no_known_split_are_counted(export, tmp_path):
    for n, name in enumerate(("train", "dev", "batch2"), 2):
        export(tmp_path / name, n=n)
    assert_scene(*noted(r"split='other' reads \(4\).*batch2", tmp_path))
    assert_scene(*load_dataset(tmp_path, "other"), 4)


def test_numbered_folders_of_one_split_keep_their_own_labels(tmp_path):
    for name in ("train1", "train2"):
        file = exports.voc(tmp_path / "images" / name, n=1)
        write(tmp_path / "annotations" / name / file.name, file.read_text().replace("nut", name))
        file.unlink()
    X, y = load_dataset(tmp_path)
    assert [Path(x).parent.name for x in X] == [o.labels[0] for o in y] == ["train1", "train2"]


def test_a_split_keeps_its_own_name_beside_one_of_the_same_meaning(tmp_path):
    for n, name in enumerate(("dev", "val"), 1):
        exports.yolo(tmp_path / name, n=n, names=None)
    write(tmp_path / "data.yaml", "dev: dev/images\nval: val/images\nnames: [nut, bolt]")
    with warnings.catch_warnings(action="ignore"):
        assert [len(load_dataset(tmp_path, name)[0]) for name in ("dev", "val")] == [1, 2]


def test_stray_files_do_not_join_a_yolo_set(tmp_path):
    exports.yolo(tmp_path, n=4)
    image(tmp_path / "images/blank.png", seed=10)
    write(tmp_path / "runs/predict/labels/blank.txt", "1 0.5 0.5 0.5 0.5")
    image(tmp_path / "previews/a.png")
    assert list(map(len, noted("previews", tmp_path)[1])) == [0, 2, 2, 2, 2]
    write(tmp_path / "labels/classes.txt", "bolt\nnut")
    with pytest.raises(ValueError, match="number the classes differently"):
        load_dataset(tmp_path)


def test_label_studios_short_exports(tmp_path):
    images(tmp_path, 2)
    own = [("p0", "ok"), ("p1", "ok"), ("p1", "bad")]
    tasks = [
        {"image": f"/data/upload/1/12345678-{name}.png", "camera": name, "choice": choice}
        | {"annotator": 1, "annotation_id": 7}
        for name, choice in own
    ]
    write(tmp_path / "a.json", tasks)
    assert noted("latest of several", tmp_path)[1].tolist() == ["ok", "bad"]
    (tmp_path / "a.json").unlink()
    box = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["nut"]}
    cell = json.dumps([box]).replace('"', '""')
    write(
        tmp_path / "a.csv", f'annotation_id,annotator,image,label\n1,1,p0.png,"{cell}"\n2,1,p1.png,'
    )
    assert [found.boxes.tolist() for found in load_dataset(tmp_path)[1]] == [[BOXES["nut"]], []]


def test_roboflows_voc_polygons(tmp_path):
    file, points = exports.voc(tmp_path, n=1), "<x1>16</x1><y1>12</y1><x2>48</x2><y2>12</y2>"
    polygon = f"<polygon>{points}<x3>48</x3><y3>36</y3></polygon></object>"
    write(file, file.read_text().replace("</object>", polygon, 1))
    assert noted("task='segment'", tmp_path)[1][0].masks is None
    assert load_dataset(tmp_path, task="segment")[1][0].masks[0].sum() == pytest.approx(384, abs=20)


def test_split_folders_with_longer_names(tmp_path):
    for name in ("Train_Alphabet/A", "Train_Alphabet/B", "Test_Alphabet/A"):
        images(tmp_path / name, 1)
    assert [load_dataset(tmp_path, k)[1].tolist() for k in (None, "test")] == [["A", "B"], ["A"]]


def test_class_folders_with_and_without_splits(tmp_path):
    for name in ("train/car", "train/train", "validation/car"):
        images(tmp_path / name, 2)
    assert load_dataset(tmp_path)[1].tolist() == ["car", "car", "train", "train"]
    assert load_dataset(tmp_path, "val")[1].tolist() == ["car", "car"]
    assert load_dataset(tmp_path / "train")[1].tolist() == ["car", "car", "train", "train"]
    with pytest.raises(ValueError, match="no splits"):
        load_dataset(tmp_path / "train", "val")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/a.png", "valid/b.png"], "look like splits"),
        (["images/a.png", "masks/b.png"], "names of classes"),
        (["photos/a.png", "export.json"], r"export\.json may hold labels"),
        (["day/a.png", "night/b.png", "annotations/a.mat"], r"a\.mat may hold labels"),
        (["a.png"], "no class folders and no labels"),
    ],
)
def test_doubtful_folders_are_not_taken_for_classes(files, message, tmp_path):
    for name in files:
        image(tmp_path / name) if name.endswith(".png") else write(tmp_path / name, {"a": 1})
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        assert files == ["a.png"] or len(load_dataset(tmp_path, format="folders")[1]) == str(
            files
        ).count(".png")


def test_two_formats_must_agree(tmp_path):
    exports.voc(tmp_path)
    file = exports.yolo(tmp_path, pictures=".", labels=".")
    assert_scene(*load_dataset(tmp_path))
    write(file, "0 0.5 0.5 0.25 0.25\n")
    with pytest.raises(ValueError, match="format='yolo' or format='voc'"):
        load_dataset(tmp_path)
    assert_scene(*load_dataset(tmp_path, format="voc"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "cocoa"}, ValueError, "'coco'"),
        ({"format": "cvat"}, ValueError, "no labels in the format"),
        ({"encodng": "gbk"}, TypeError, "encoding"),
        ({"task": "detection"}, ValueError, "detect"),
        ({"images": "nowhere"}, FileNotFoundError, "nowhere"),
    ],
)
def test_a_wrong_option_is_named(options, error, message, tmp_path):
    exports.voc(tmp_path)
    with pytest.raises(error, match=message):
        load_dataset(tmp_path, **options)


CIRCLE, ELLIPSE, TURNED = [22, 14, 42, 34], [26, 4, 38, 44], [28, 4, 36, 44]
SHAPES = [
    (exports.labelme, {"shape_type": "circle", "points": [[32, 24], [38, 32]]}, CIRCLE, 314),
    (exports.labelme, {"points": [[22, 14], [42, 14], [42, 34]]}, CIRCLE, 200),
    (exports.cvat, 'ellipse cx="32" cy="24" rx="20" ry="6" rotation="90"', ELLIPSE, 377),
    (exports.cvat, 'box xtl="12" ytl="20" xbr="52" ybr="28" rotation="90"', TURNED, 320),
    (exports.cvat, 'mask rle="1,2,1,2" left="5" top="7" width="3" height="2"', [6, 7, 8, 9], 4),
    (exports.via, {"name": "circle", "cx": 32, "cy": 24, "r": 10}, CIRCLE, 314),
    (
        exports.via,
        {"name": "ellipse", "cx": 32, "cy": 24, "rx": 20, "ry": 6, "theta": np.pi / 2},
        *(ELLIPSE, 377),
    ),
    (  # which turns about its first corner
        exports.labelstudio,
        {"x": 56.25, "y": 4 / 0.48, "width": 62.5, "height": 8 / 0.48, "rotation": 90},
        *(TURNED, 320),
    ),
    (exports.labelstudio, {"x": 50, "y": 50, "radiusX": 9.375, "radiusY": 20 / 0.48}, ELLIPSE, 377),
]


@pytest.mark.parametrize(("export", "shape", "box", "area"), SHAPES)
def test_shapes_become_masks_with_the_right_box(export, shape, box, area, tmp_path):
    shapes = {
        exports.labelme: lambda: [{"label": "a", **shape}],
        exports.cvat: lambda: f'<{shape} label="a"/>',
        exports.via: lambda: {"a": shape},
        exports.labelstudio: lambda: [{"labels": ["a"], **shape}],
    }
    export(tmp_path, shapes[export]())
    found = load_dataset(tmp_path)[1][0]
    np.testing.assert_allclose(found.boxes, [box], atol=1e-4)
    assert found.masks.sum() == pytest.approx(area, rel=0.06)


def test_a_tilted_ellipse_has_its_exact_bounding_box(tmp_path):
    for angle in np.random.default_rng(0).uniform(-360, 360, 5):
        shape = f'<ellipse label="a" cx="32" cy="24" rx="20" ry="6" rotation="{angle}"/>'
        cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
        half = np.hypot([20 * cos, 20 * sin], [6 * sin, 6 * cos])
        box = load_dataset(exports.cvat(tmp_path, shape))[1][0].boxes[0]
        np.testing.assert_allclose(box, np.tile([32, 24], 2) + np.r_[-half, half], atol=1e-4)


def test_a_label_studio_brush(tmp_path):
    mask = np.zeros(exports.SIZE, bool)
    mask[10:12] = True
    bits = f"{4 * mask.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for rows, value in ((10, 0), (2, 255), (36, 0)):
        bits += f"111{4 * 64 * rows - 1:016b}{value:08b}"
    packed = [int(bits[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(bits), 8)]
    exports.labelstudio(tmp_path, [{"format": "rle", "rle": packed, "brushlabels": ["a"]}])
    assert (load_dataset(tmp_path)[1][0].masks == mask).all()


def test_lines_and_points_are_used_where_the_task_can_and_else_counted(tmp_path):
    shapes = [
        {"label": "leaf", "shape_type": "polygon", "points": [[2, 2], [40, 2], [40, 40]]},
        {"label": "tip", "shape_type": "point", "points": [[30, 10]]},
        {"label": "crack", "shape_type": "line", "points": [[50, 5], [60, 30]]},
    ]
    exports.labelme(tmp_path, shapes, n=1)
    (found,) = noted(r"lines.*\(1\).*shapes\[2\]", tmp_path)[1]
    assert found.keypoints.tolist() == [[[30, 10, 2]]] and found.labels.tolist() == ["leaf"]
    (found,) = noted(r"points.*\(1\).*shapes\[1\]", tmp_path, task="detect")[1]
    assert found.boxes.tolist() == [[2, 2, 40, 40], [50, 5, 60, 30]] and found.keypoints is None
    (found,) = noted("lines.*points", tmp_path, task="segment")[1]
    assert found.labels.tolist() == ["leaf"] and found.keypoints is None


def test_a_cvat_skeleton_and_tags(tmp_path):
    points = [("left", "5,5", 0, 0), ("right", "25,9", 1, 0), ("tail", "9,9", 0, 1)]
    joints = "".join(
        '<points label="{}" points="{}" occluded="{}" outside="{}"/>'.format(*p) for p in points
    )
    exports.cvat(tmp_path, f'<skeleton label="ant">{joints}</skeleton><tag label="day"/>', n=1)
    (found,) = noted("tags", tmp_path)[1]
    assert found.keypoints.tolist() == [[[5, 5, 2], [25, 9, 1], [0, 0, 0]]]
    assert found.flip_idx.tolist() == [1, 0, 2]
    assert noted("shapes", tmp_path, task="classify")[1].tolist() == ["day"]


def test_exact_copies_of_a_shape_are_dropped(tmp_path):
    box = '<box label="a" xtl="1" ytl="2" xbr="30" ybr="40"/>\n'
    exports.cvat(tmp_path, box * 2 + box.replace('"a"', '"b"').replace("30", "35"), n=1)
    assert noted(r"copies.*\(1\)", tmp_path)[1][0].labels.tolist() == ["a", "b"]


def test_embedded_images_are_read_and_can_be_written_out(tmp_path):
    exports.labelme(tmp_path / "set", embedded=True)
    X, y = load_dataset(tmp_path / "set")
    assert_scene(*load_dataset(datasets.write_voc(X, y, tmp_path / "out")))
    expected = np.asarray(Image.open(image(tmp_path / "same.png", seed=1)))
    assert (np.asarray(Image.open(tmp_path / "out/JPEGImages/p1.png")) == expected).all()


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        ({"pictures": ".", "labels": "."}, {}),
        ({"names": "labels/classes.txt"}, {}),
        ({"names": None}, {"parts.yml": "train: images\nnames: [nut, bolt]"}),
        ({"names": None}, {"parts.yaml": "train: IMAGES\rnames: [nut, bolt]"}),
        ({"names": None}, {"data.yaml": "names: [nut, bolt]"}),
        ({"names": None}, {"data.yaml": "train: ../images\nnames: [nut, bolt]"}),
        ({"names": None}, {"data.yaml": "path: ../set\ntrain: images\nnames: [nut, bolt]"}),
        ({"names": None}, {"data.yaml": "train: C:\\me\\set\\images\nnames: [nut, bolt]"}),
        ({"names": None}, {"data.yaml": "path: /content/x\ntrain: images\nnames: [nut, bolt]"}),
    ],
)
def test_yolo_sets_as_people_arrange_them(layout, files, tmp_path):
    exports.yolo(root := tmp_path / "set", **layout)
    for name, text in files.items():
        assert_scene(*load_dataset(write(root / name, text)))
    assert_scene(*load_dataset(root))
    assert_scene(*datasets.load_yolo(root))


def test_a_yaml_finds_its_set_in_the_datasets_folder_of_ultralytics(tmp_path, monkeypatch):
    exports.yolo(tmp_path / "store" / "parts", names=None)
    write(tmp_path / "config/Ultralytics/settings.json", {"datasets_dir": str(tmp_path / "store")})
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "config"))
    file = write(tmp_path / "a/b/parts.yaml", "path: parts\ntrain: images\nnames: [nut, bolt]")
    assert_scene(*load_dataset(file))


def test_yolo_without_names_has_numbers_and_a_last_column_is_a_score(tmp_path):
    write(exports.yolo(tmp_path, n=1, names=None), "3 0.5 0.5 0.5 0.5 0.75\n")
    (found,) = load_dataset(tmp_path)[1]
    assert (found.labels.tolist(), found.scores.tolist()) == ([3], [0.75])
    assert found.boxes.tolist() == [BOXES["nut"]]


def test_names_match_in_any_letter_case_and_unicode_form(tmp_path):
    file = exports.coco(tmp_path, n=1)
    stored = tmp_path / "images/default" / unicodedata.normalize("NFD", "café.PNG")
    stored.with_name("p0.png").rename(stored)
    write(file, file.read_text().replace("p0.png", "/srv/media/upload/7/Caf\\u00e9.png"))
    assert load_dataset(tmp_path)[0].tolist() == [str(stored)]


def test_two_images_of_one_name_are_not_guessed_between(tmp_path):
    file = exports.coco(tmp_path)
    for folder in ("day", "night"):
        image(tmp_path / "more" / folder / "q.png")
    write(file, file.read_text().replace("p1.png", "q.png"))
    assert_scene(*noted(r"ambiguous \(1\).*q\.png", tmp_path), n=1)


def test_coco_fields_that_exporters_fill_with_nothing(tmp_path):
    empty = {"segmentation": None, "area": 0, "iscrowd": None, "keypoints": [], "score": None}
    exports.coco(tmp_path, attributes={"rotation": 0}, **empty)
    X, y = load_dataset(tmp_path)
    assert_scene(X, y)
    assert y[0].masks is None and y[0].keypoints is None and not y[0].iscrowd.any()


def test_brush_masks_marked_as_crowds_are_objects(tmp_path):
    runs = {"size": [48, 64], "counts": [100, 10, 48 * 64 - 110]}
    exports.coco(tmp_path, iscrowd=1, segmentation=runs)
    assert not noted("crowds=True", tmp_path)[1][0].iscrowd.any()
    assert load_dataset(tmp_path, crowds=True)[1][0].iscrowd.all()


def test_difficult_objects_can_be_ignored_in_scoring(tmp_path):
    exports.voc(tmp_path, n=1, difficult=1)
    found = [Instances([BOXES["nut"]], ["nut"], scores=[0.9])]
    assert evaluate_objects(load_dataset(tmp_path)[1], found)["AP"] == pytest.approx(0.5)
    ignoring = load_dataset(tmp_path, difficult="ignore")[1]
    assert evaluate_objects(ignoring, found)["AP"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252", "gbk", "shift_jis"])
@pytest.mark.parametrize("export", EXPORTS)
def test_every_reader_takes_other_encodings(export, encoding, tmp_path):
    export(tmp_path)
    needs_naming, name = encoding in ("gbk", "shift_jis"), "écrou"
    name = "螺母" if needs_naming else name
    for file in (f for f in tmp_path.rglob("*.*") if f.suffix != ".png"):
        file.write_bytes(file.read_text().replace("nut", name).encode(encoding))
    y = load_dataset(tmp_path, **{"encoding": encoding} if needs_naming else {})[1]
    assert y[0].labels.tolist() == [name, "bolt"]


@pytest.mark.parametrize("encoding", ["koi8-r", "gb2312"])
def test_an_xml_declaration_counts(encoding, tmp_path):
    file = exports.voc(tmp_path, n=1)
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + file.read_text().replace("nut", "гайка")
    file.write_bytes(text.encode(encoding))
    assert load_dataset(tmp_path)[1][0].labels[0] == "гайка"


@pytest.mark.parametrize("kind", ["boxes", "masks", "keypoints"])
@pytest.mark.parametrize("writer", [datasets.write_voc, datasets.write_labelme])
def test_what_is_written_reads_back(writer, kind, tmp_path):
    pixels, shapes = datasets.make_shapes(5, 64, random_state=0)
    X = [tmp_path / f"{i % 2}" / f"{i // 2}.png" for i in range(5)]  # which share their names
    for path, values in zip(X, pixels, strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(values).save(path)
    extra = [{} if kind == "boxes" else {kind: getattr(s, kind)} for s in shapes]
    y = [Instances(s.boxes, s.labels, **more) for s, more in zip(shapes, extra, strict=True)]
    y[4] = y[4][:0]
    files, found = load_dataset(writer(X, y, tmp_path / "out"))
    by_image = {np.asarray(Image.open(f)).tobytes(): o for f, o in zip(files, found, strict=True)}
    for values, expected in zip(pixels, y, strict=True):
        read = by_image[values.tobytes()]
        assert read.labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(read.boxes, expected.boxes, atol=1 if kind == "masks" else 1e-4)
        if writer is datasets.write_labelme and kind != "boxes" and len(expected):
            np.testing.assert_allclose(getattr(read, kind), getattr(expected, kind), atol=1e-4)


@pytest.mark.parametrize("writer", [datasets.write_voc, datasets.write_labelme])
def test_a_writer_adds_batches_and_leaves_nothing_half_written(writer, tmp_path):
    X, out = images(tmp_path / "new", 3), tmp_path / "out"
    y = [Instances(list(BOXES.values()), list(BOXES))] * 3
    writer(X[:1], y[:1], out, classes=list(BOXES))
    before = sorted(out.rglob("*"))
    with pytest.raises(FileExistsError, match="p0"):
        writer(X[::-1], y, out)
    assert sorted(out.rglob("*")) == before
    writer(X[1:], y[1:], out, classes=list(BOXES))
    assert_scene(*load_dataset(out), 3)


def test_a_label_stays_text_in_xml(tmp_path):
    y = [Instances([[1, 2, 9, 9]], ["<b>&amp;'\""])]
    out = datasets.write_voc(images(tmp_path, 1), y, tmp_path / "out")
    assert load_dataset(out)[1][0].labels.tolist() == y[0].labels.tolist()


def test_real_exports_hold_the_same_strawberries(shared):
    reference = json.loads((shared / "exports/tools/labelme/strawberry.json").read_text())
    assert len(reference["shapes"]) == 17
    folders = [path for path in (shared / "exports/tools").iterdir() if path.is_dir()]
    assert len(folders) == 8
    for folder in folders:
        with warnings.catch_warnings(action="ignore"):
            X, y = load_dataset(folder)
        (found,) = (o for x, o in zip(X, y, strict=True) if Path(x).stem == "strawberry")
        assert len(X) == 4 and found.labels.tolist() == ["strawberry"] * 17, folder


def choices(name, **chosen):
    results = [{"from_name": k, "value": {"choices": [v]}} for k, v in chosen.items()]
    return {"annotations": [{"result": results}], "data": {"image": name}}


def test_label_names_one_of_label_studios_fields(tmp_path):
    images(tmp_path, 2)
    tasks = [choices("p0.png", kind="cat", look="dim"), choices("p1.png", kind="dog", look="lit")]
    write(tmp_path / "tasks.json", tasks)
    assert load_dataset(tmp_path, label="look")[1].tolist() == ["dim", "lit"]
    with pytest.raises(ValueError, match="field 'kinds'.*'kind'"):
        load_dataset(tmp_path, label="kinds")


def test_an_image_that_is_labelled_twice_counts_once_or_is_named(tmp_path):
    images(tmp_path / "tags", 2)
    tasks = [choices("p0.png", kind="cat"), choices("p1.png", kind="dog")]
    write(tmp_path / "tags" / "monday.json", tasks[:1])
    write(tmp_path / "tags" / "friday.json", tasks)
    assert load_dataset(tmp_path / "tags")[1].tolist() == ["cat", "dog"]
    write(tmp_path / "tags" / "monday.json", [choices("p0.png", kind="owl")])
    with pytest.raises(ValueError, match="monday.json label .*p0.png differently"):
        load_dataset(tmp_path / "tags")
    content = json.loads((file := exports.coco(tmp_path / "boxes")).read_text())
    content["images"].append({"id": 2, "file_name": "p0.png"})
    content["images"][1] = {"id": 1, "coco_url": "http://host/set/p1.png"}
    X, _ = noted("listed again.*p0.png", write(file, content))
    assert [Path(x).stem for x in X] == ["p0", "p1", "p0"]


@pytest.mark.parametrize("prefix", ["0a1b2c3d-", "71234567-", "0a1b2c3d__"])
def test_images_are_found_under_the_names_that_uploading_gave_them(prefix, tmp_path):
    paths = [str(image(tmp_path / "images" / name)) for name in ("a (1).png", "b c.png", "b_c.png")]
    for number, name in enumerate(("a_1", "b c", "b_c")):
        write(tmp_path / "labels" / f"{prefix}{name}.txt", f"{number} 0.5 0.5 0.5 0.5")
    X, y = load_dataset(tmp_path)
    assert X.tolist() == paths and [found.labels.tolist() for found in y] == [[0], [1], [2]]


def test_label_studios_file_for_each_annotation(tmp_path):
    for number, task in enumerate(json.loads((file := exports.labelstudio(tmp_path)).read_text())):
        own = {"completed_by": 1, **task.pop("annotations")[0], "task": task}
        write(tmp_path / "out" / f"{number}.json", own)
    file.unlink()
    assert_scene(*load_dataset(tmp_path))


@pytest.mark.parametrize(
    ("export", "name", "line"),
    [
        (exports.voc, "ImageSets/{}.txt", "p{}"),
        (exports.yolo, "autosplit_{}.txt", "images/p{}.png"),
    ],
)
def test_other_places_for_lists_of_splits(export, name, line, tmp_path):
    export(tmp_path)
    for number, split in enumerate(("val", "train")):
        write(tmp_path / name.format(split), line.format(number))
    assert_scene(*load_dataset(tmp_path, "val"), 1)


def test_an_image_without_its_extension_is_counted(tmp_path):
    images(tmp_path / "cat", 1)
    images(tmp_path / "dog", 2)[1].rename(tmp_path / "dog" / "p1.png_large")
    write(tmp_path / "dog" / "notes", "PNG files")
    assert len(noted(r"lack an extension.*\(1\): .*png_large", tmp_path)[0]) == 2


def test_unknown_label_files_among_subfolders_are_refused_or_counted(tmp_path):
    for day in ("monday", "friday"):
        images(tmp_path / day, 1)
    write(tmp_path / "settings.json", {"box": "a.png"})
    assert len(load_dataset(tmp_path)[0]) == 2
    write(tmp_path / "grades.xlsx", "")
    write(tmp_path / "export.json", [{"image": "monday/p0.png", "grade": 1}])
    noted(r"recognised \(2\): .*grades.xlsx; .*export.json", tmp_path)
    write(tmp_path / "export.json", [{"image": "monday/p0.png", "annotations": []}])
    with pytest.raises(ValueError, match="export.json may hold labels"):
        load_dataset(tmp_path)


def test_coco_is_recognised_behind_a_long_first_section(tmp_path):
    content = json.loads((file := exports.coco(tmp_path)).read_text())
    more = [{"id": k, "name": f"part {k}"} for k in range(2, 1000)]
    write(file, {"categories": content.pop("categories") + more, **content})
    assert_scene(*load_dataset(tmp_path))


def test_a_listed_name_with_a_dot_is_not_taken_for_another(tmp_path):
    exports.voc(tmp_path)
    write(tmp_path / "ImageSets" / "Main" / "train.txt", "p0.png 1\np1.5")
    assert_scene(*noted("without an XML file.*line 2", tmp_path), 1)
