"""Write the data of regress.yaml: generated pictures of one shape each, and its width in pixels."""

from pathlib import Path

from PIL import Image

from fitvision.datasets import make_shapes

folder, lines = Path(__file__).with_name("measurements"), ["file,width"]
folder.mkdir(exist_ok=True)
for index, (pixels, found) in enumerate(
    zip(*make_shapes(1000, max_objects=1, random_state=0), strict=True)
):
    Image.fromarray(pixels).save(folder / f"{index}.png")
    lines.append(f"{index}.png,{found.boxes[0, 2] - found.boxes[0, 0]:g}")
(folder / "sizes.csv").write_text("\n".join(lines) + "\n")
