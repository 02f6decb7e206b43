"""Run the notebooks from top to bottom, and keep their outputs in them.

python scripts/run_notebooks.py [NOTEBOOK ...]
"""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"

for path in [Path(name) for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb")):
    notebook, started = nbformat.read(path, 4), time.perf_counter()
    NotebookClient(notebook, record_timing=False).execute()
    for cell in notebook.cells:  # progress bars and warnings would only show this machine's details
        if "outputs" in cell:
            cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)
