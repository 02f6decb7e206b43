from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).resolve().parent.parent / "notebooks").glob("*.ipynb"))


def test_every_notebook_runs_and_draws(tmp_path, monkeypatch):
    """One kernel serves all, to import torch once; its names are cleared in between."""
    monkeypatch.setenv("FITVISION_QUICK", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    each = [nbformat.read(path, 4).cells for path in NOTEBOOKS]
    joined = nbformat.v4.new_notebook()
    for cells in each:
        joined.cells += [nbformat.v4.new_code_cell("%reset -f"), *cells]
    NotebookClient(joined, resources={"metadata": {"path": tmp_path}}, timeout=300).execute()
    assert len(each) >= 5 and not any(tmp_path.iterdir())
    for cells in each:
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", ()) for output in outputs)
        assert not [output.text for output in outputs if "UserWarning" in output.get("text", "")]
