"""Make a data set for utility.py: Material Design Icons (Pictogrammers, Apache 2.0), each captioned by its name.

npm pack @mdi/font@7.4.47 && tar xzf mdi-font-7.4.47.tgz && python benchmarks/icons.py package icons
"""

import argparse
import random
import re
from pathlib import Path

import datasets
from PIL import Image, ImageDraw, ImageFont

_SIDE = 112
_SPLITS = {"validation": slice(1000), "train": slice(1000, 4000)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the unpacked @mdi/font")
    parser.add_argument("output", type=Path, help="a folder for train.parquet and validation.parquet")
    options = parser.parse_args()
    font = ImageFont.truetype(options.package / "fonts/materialdesignicons-webfont.ttf", _SIDE)
    styles = (options.package / "css/materialdesignicons.css").read_text()
    rows = {}  # by pixels, since a few icons have two names
    for name, code in re.findall(r'\.mdi-([\w-]+)::before \{\s*content: "\\(\w+)"', styles):
        image = Image.new("L", (_SIDE, _SIDE), "white")
        ImageDraw.Draw(image).text((_SIDE / 2, _SIDE / 2), chr(int(code, 16)), "black", font, anchor="mm")
        rows[image.tobytes()] = {"image": image, "caption": name.replace("-", " ")}
    shuffled = random.Random(0).sample(list(rows.values()), len(rows))
    for split, part in _SPLITS.items():
        datasets.Dataset.from_list(shuffled[part]).to_parquet(options.output / f"{split}.parquet")


if __name__ == "__main__":
    main()
