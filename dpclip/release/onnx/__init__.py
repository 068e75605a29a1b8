"""Adding ONNX graphs to a release, in the layout of transformers.js. Importing this needs the extra `onnx`.

The release keeps its safetensors and its statement, so whatever took it before takes it still.
"""

import json
import shutil
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from dpclip.encoding.preprocessing import Preprocessing
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.release import card, record
from dpclip.release.onnx import graphs, tokens
from dpclip.release.verify import require_intact
from dpclip.utils.errors import UserError
from dpclip.utils.files import write_json

_TEMPLATES = Environment(
    loader=PackageLoader("dpclip.release", "kinds"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def require_convertible(encoder: Encoder) -> None:
    """Refuse a model whose image tower or tokenizer has no form that runs without torch."""
    if encoder.family.masks_patches:
        raise UserError(
            f"{encoder.family.title} with NaFlex has no ONNX export: it resizes its positions to each image's shape. "
            "Serve it with transformers, or tune a model of one fixed size, such as google/siglip2-base-patch16-224."
        )
    if encoder.has_text:
        tokens.standalone(encoder)


def add_onnx(folder: Path) -> None:
    """Add the towers' graphs, their preprocessing and a section of the card to the release in a draft `folder`."""
    stated = require_intact(folder)  # the hashes are taken anew below, which would hide any earlier change
    (folder / record.FILE_NAME).unlink()  # a draft that a kill leaves must not pass for a release
    encoder = load_encoder(folder, any_kind=True)
    require_convertible(encoder)
    encoder.image_processor.save_pretrained(folder)
    if encoder.has_text:
        tokens.standalone(encoder).save(str(folder / tokens.FILE_NAME))
    towers = {side: graphs.write(encoder, side, folder) for side in encoder.sides}

    # In a browser, transformers.js would look for quantised weights. It fetches external ones only if told to.
    external = {data.name.removesuffix("_data"): 1 for data in sorted(folder.glob("onnx/*.onnx_data"))}
    config = json.loads((folder / "config.json").read_bytes())
    config["transformers.js_config"] = {"dtype": "fp32", "use_external_data_format": external}
    write_json(folder / "config.json", config)
    section = _TEMPLATES.get_template("onnx.md.jinja").render(
        towers=towers, images=encoder.image_processor, is_plain=Preprocessing.of(encoder.image_processor) is not None
    )
    with (folder / card.FILE_NAME).open("ab") as file:
        file.write(f"\n{section}\n".encode())

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:  # some writers ignore the umask
        shutil.copymode(folder / "config.json", path)
    digests = {path.relative_to(folder).as_posix(): record.sha256(path) for path in files}
    write_json(folder / record.FILE_NAME, stated | {"files": digests})
