import json
import sys

import numpy as np
import pytest
import torch

from fitvision import Embedder, Regressor
from helpers import blobs, quick, small_cnn, striped

onnxruntime = pytest.importorskip("onnxruntime")
COLOUR, LABELS = striped(12, (28, 28, 3))
NAMES = np.array(["cat", "dög", '<"x">'])[LABELS]
CASES = {
    "cnn": (quick(tta=True), COLOUR, NAMES, "predict_proba"),
    "own multi-label": (quick(small_cnn), COLOUR, np.eye(3, dtype=int)[LABELS], "predict_proba"),
    "regressor": (quick(kind=Regressor), blobs()[0], 1000 + blobs()[1], "predict"),
    "timm": (
        Embedder("test_vit", pretrained=False, image_size=32),
        striped(9, (32, 32, 3))[0],
        None,
        "transform",
    ),
}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("case", CASES)
def test_exported_files_agree_at_any_batch_size(case, suffix, tmp_path, capfd):
    estimator, X, y, method = CASES[case]
    file = estimator.fit(X, y).export(tmp_path / "deep" / f"model{suffix}")
    assert list(file.parent.iterdir()) == [file] and capfd.readouterr().out == ""
    if suffix == ".onnx":
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        metadata = {
            k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()
        }
    else:
        extra = {"fitvision.json": ""}
        module = torch.export.load(file, extra_files=extra).module()
        metadata = json.loads(extra["fitvision.json"])
    for n in (1, 7):
        x = (X[:n].transpose(0, 3, 1, 2) if X.ndim == 4 else X[:n]).astype(np.float32, order="C")
        found = session.run(None, {"input": x})[0] if suffix == ".onnx" else module(torch.tensor(x))
        expected = getattr(estimator, method)(X[:n]).reshape(n, -1)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-5)
    assert metadata["input_shape"] == list(x.shape[1:])
    if case == "cnn":
        assert metadata["classes"] == sorted(set(NAMES))


def test_an_unknown_suffix_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    clf = quick().fit(*blobs())
    with pytest.raises(ValueError, match=r"\.onnx, or \.pt2"):
        clf.export(tmp_path / "model.h5")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"pip install.*\[onnx\]"):
        clf.export(tmp_path / "model.onnx")
