"""Install fitvision as its users do, outside the checkout, and run it there. Needs `uv` and git.

python scripts/check_installs.py            from a wheel, an sdist and a git URL
python scripts/check_installs.py --lowest   the tests, on the lowest supported versions
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LOWEST = ("torch", "torchvision", "numpy", "scikit-learn")
PHOTOS = """
import pathlib, numpy
from PIL import Image
for number, pixels in enumerate(numpy.random.default_rng(0).integers(0, 99, (12, 32, 32, 3), "u1")):
    folder = pathlib.Path("photos", "ab"[number % 2])
    folder.mkdir(parents=True, exist_ok=True)
    for file in (folder / f"{number}.jpg", "new.jpg"):
        Image.fromarray(pixels + 150 * (number % 2)).save(file)
"""
CHECKS = """
from importlib.metadata import files
tops = {file.parts[0] for file in files("fitvision") if ".dist-info" not in file.parts[0]}
assert tops == {"fitvision", ".."}, tops  # the latter leads to the command
try:
    clf.export("model.onnx")
except ImportError as error:
    assert "pip install" in str(error), error
else:
    raise AssertionError("ONNX is an extra, and was there without being asked for")
"""


def run(*command: Any, cwd: Path) -> None:
    subprocess.run([*map(str, command)], cwd=cwd, check=True)


def environment(folder: Path, *requirements: Any) -> Path:
    """Make a fresh environment in ``folder``, and give where its programs are."""
    folder.mkdir()
    programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    run("uv", "venv", "--quiet", "--python", sys.executable, "env", cwd=folder)
    run(
        "uv",
        "pip",
        "install",
        "--quiet",
        "--python",
        programs / "python",
        *requirements,
        cwd=folder,
    )
    return programs


def as_a_user(scratch: Path) -> None:
    run("git", "clone", "--quiet", ROOT, "clone", cwd=scratch)
    run("uv", "build", "--quiet", "--out-dir", "dist", "clone", cwd=scratch)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    sources = {
        "wheel": next(scratch.glob("dist/*.whl")),
        "sdist": next(scratch.glob("dist/*.tar.gz")),
        "git": f"git+{(scratch / 'clone').as_uri()}",
    }
    for name, source in sources.items():
        programs, here = environment(scratch / name, source), scratch / name
        run(programs / "python", "-c", PHOTOS + example + CHECKS, cwd=here)
        run(programs / "fitvision", "train", "data=photos", "epochs=2", "output_dir=run", cwd=here)
        print(f"From the {name}: the example and the command ran.", flush=True)


def on_the_lowest(scratch: Path, options: list[str]) -> None:
    floors = dict(re.findall(r"^ +([\w-]+)>=([\d.]+)$", (ROOT / "setup.cfg").read_text(), re.M))
    pins = [f"{name}=={floors[name]}.*" for name in LOWEST]
    programs = environment(scratch / "lowest", f"{ROOT}[dev]", *pins)
    run(programs / "python", "-m", "pytest", ROOT / "tests", *options, cwd=scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowest", action="store_true")
    args, for_pytest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        on_the_lowest(Path(folder), for_pytest) if args.lowest else as_a_user(Path(folder))
