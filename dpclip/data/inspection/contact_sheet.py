"""A page of decoded images with their captions. It is one file, and loads nothing from elsewhere."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from dpclip.config import Lines
from dpclip.data.images import Unreadable
from dpclip.data.records import Records
from dpclip.utils.errors import UserError
from dpclip.utils.files import replacing

IMAGES_SHOWN = 48
_SIDE = 224
_TEXTS_SHOWN, _CHARACTERS_SHOWN = 5, 400


def write_contact_sheet(path: Path, records: Records, texts: Sequence[Lines]) -> None:
    """Of rows spread evenly through the data."""
    count = min(IMAGES_SHOWN, len(records))
    tiles = [_tile(records, row, texts[row]) for row in (place * len(records) // count for place in range(count))]
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("contact_sheet.jinja")
    try:
        with replacing(path) as draft:
            draft.write_text(template.render(tiles=tiles, rows=len(records), side=_SIDE), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def _tile(records: Records, row: int, texts: Lines) -> dict[str, object]:
    tile: dict[str, object] = {
        "place": records.place(row),
        "key": f"{records.columns.key}: {records.unit_keys[row]!s}" if records.columns.key else None,
        "texts": [text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN) for text in texts[:_TEXTS_SHOWN]],
    }
    try:
        image = records.load_image(row)
    except Unreadable as fault:
        return tile | {"fault": str(fault)}
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # training ignores colour profiles, so the browser must too
    file = io.BytesIO()
    image.save(file, "PNG")
    return tile | {"png": base64.b64encode(file.getvalue()).decode()}
