import importlib
import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OUTPUT = re.compile(r"^```output\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [p for p in sorted(ROOT.glob("docs/**/*.md")) if BLOCK.search(p.read_text("utf-8"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the tutorial finds the photos
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    runpy.run_path(str(script))
    assert all(OUTPUT.findall(page.read_text("utf-8"))), "Fill the outputs: scripts/run_docs.py"


def test_the_readmes_example_runs(photos, offline, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos[0][0], "new.jpg")
    Path("example.py").write_text(BLOCK.findall((ROOT / "README.md").read_text("utf-8"))[0])
    runpy.run_path("example.py")
    assert f"['class{photos[1][0]}']" in capsys.readouterr().out


@pytest.mark.slow
def test_the_digits_script_trains_saves_and_reloads(capsys):
    runpy.run_path(str(ROOT / "examples" / "digits.py"))
    trained, reloaded = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert trained == reloaded > 0.97


def test_the_table_of_benchmarks_is_written_from_the_recorded_figures(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    results = importlib.import_module("results")
    assert results.page() == results.PAGE.read_text("utf-8"), "Run benchmarks/results.py"
    monkeypatch.setattr(results, "FIGURES", tmp_path / "figures.jsonl")
    results.FIGURES.touch()
    for side, machine, seconds in [("peer", "x", 1234), ("we", "x", 1), ("we", "y", 2)]:
        results.put("job", side, machine, {"AP": [0.2, 0.1, 0.6], "seconds": seconds})
    assert results.table(results.read(), ["job"], ["AP", "MB", "seconds"]).splitlines()[2:] == [
        "|job|peer|0.300±0.250||1,234|A|",
        "||we|0.300±0.250|||B|",  # a time by another machine or clock says nothing
    ]
