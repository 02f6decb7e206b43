"""Create ``.venv`` with fitvision in it, then run Python there with this script's arguments.

python scripts/bootstrap.py examples/digits.py
python scripts/bootstrap.py -m pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install() -> None:
    """Install the project and its development extra, unless that is done and still current."""
    stamp = ENVIRONMENT / "fitvision.stamp"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "setup.cfg").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", "--editable", ".[dev]"]
    if subprocess.call(command, cwd=ROOT):
        sys.exit("The installation failed; pip's reason is above.")
    stamp.write_text(wanted)


if __name__ == "__main__":
    install()
    if sys.argv[1:]:
        sys.exit(subprocess.call([str(PYTHON), *sys.argv[1:]]))
