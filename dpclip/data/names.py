"""The usual names of columns, splits, image files and missing values."""

import re
from collections.abc import Sequence
from pathlib import PurePath

IMAGE_COLUMNS = (
    *("image", "img", "jpg", "png", "image_path", "file_name", "filename", "filepath", "path"),
    *("image_file", "image_name", "file", "jpeg", "webp", "photo", "picture", "scan"),
    *("img_path", "img_name", "image_filename", "image_index", "path_to_image"),
    *("image_paths", "file_names", "image_src", "image_url", "image_urls"),
)
CAPTION_COLUMNS = ("caption", "captions", "text", "txt", "sentences", "description")
# Taken only where there are no public classes to train on instead.
LESSER_CAPTION_COLUMNS = (
    *("conversations", "messages", "sentence", "report", "alt_text", "comment", "raw"),
    *("product_title", "product_name", "product_display_name", "title"),
)
SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "split_name", "train_test", "train_val_test", "partition")
DOWNLOAD_STATUS = "status"
DOWNLOAD_COLUMNS = frozenset({"url", DOWNLOAD_STATUS, "error_message"})  # as img2dataset writes them
CLASS_INDEX = "cls"  # a WebDataset sample's place in `classnames.txt`
LABEL_COLUMNS = ("label", "labels", "class", "category", CLASS_INDEX)
COCO_ID_COLUMNS = ("cocoid", "coco_id", "image_id")  # never a bare "id", which may count captions

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "photos", "jpegimages")
CAPTION_FOLDERS = ("captions", "caption", "texts", "text", "txt")
MASK_WORDS = "masks?|seg|segmentation|depth|labels?|normals|edges?|alpha"
INDEX_KEY = b"dpclip"  # in the metadata of what `dpclip embed` writes
PLACEHOLDERS = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "(null)", "\\n", "nil", "none", "undefined"}
    | {"unknown", "unk", "missing", "not available", "tbd", "anonymous", "anon", "guest", "(blank)", "redacted"}
    | {"#value!", "#ref!", "#name?", "#div/0!", "#num!", "#null!", "#spill!", "#calc!"}
    | {"-", "--", "---", "—", ".", "?", "??", "???", "-1", "inf", "00000000-0000-0000-0000-000000000000"}
)

# HEIC cannot be decoded. It is here so that such files are reported, and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"),
    *(".jp2", ".j2k", ".avif", ".dcm", ".dicom", ".heic", ".heif"),
)

SUFFIX_PATTERN = rf"\.(?i:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
_IMAGE_AT_THE_END = re.compile(rf"""{SUFFIX_PATTERN}(?:[?#&]\S{{0,2000}})?["'\]}}\s]*+$""")
# A data URI, or how JPEG, PNG, GIF, WebP, TIFF and BMP start in either alphabet.
BASE64_START = re.compile(
    r"data:[\w/.+-]*;base64,|(?:b')?(?=[/_]9j[/_]|iVBORw0KGg|R0lGOD|UklGR|SUkqA|TU0AK|Qk.{6}AAA)(?=[\w+/-]{60})"
)

_SPLIT_ALIASES = {"val": "validation", "valid": "validation", "dev": "validation"}
SPLIT_WORDS = ("train", "validation", "test", *_SPLIT_ALIASES)
_SPLIT_VALUES = {"training": "train", "restval": "train", "validate": "validation", "testing": "test"}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])")
_SEPARATORS = re.compile(r"[\s_-]+")


def folded(column: str) -> str:
    """Return a column's name in the spelling that `patient_id`, `PatientID` and ` Patient ID` share."""
    return _SEPARATORS.sub("", column).casefold()


def by_name(header: Sequence[str], usual: Sequence[str]) -> list[str]:
    """Return the columns that have one of the `usual` names: first those spelt so, then those spelt otherwise."""
    exact = [name for wanted in usual for name in header if name.strip().lower() == wanted]
    similar = [name for wanted in usual for name in header if folded(name) == folded(wanted)]
    return list(dict.fromkeys(exact + similar))


def is_image_name(text: str) -> bool:
    """Return whether a text ends as an image file's name does."""
    return text.strip(' "\t').lower().endswith(IMAGE_SUFFIXES)


def names_an_image(cell: str) -> bool:
    """Return whether a cell is an image's name, URL or base64, or a list that ends in a name or URL."""
    return bool(_IMAGE_AT_THE_END.search(cell) or BASE64_START.match(cell.lstrip(' "')))


def may_be_dicom(name: str | None) -> bool:
    """Return whether an image's name leaves open that it is DICOM."""
    return not (name and is_image_name(name)) or name.lower().endswith((".dcm", ".dicom"))


def first_group(found: re.Match[str] | None) -> str | None:
    """Return what a user's pattern picks out: its first group, or the whole match if it has none."""
    return found and found[min(1, found.re.groups)]


def is_litter(name: str) -> bool:
    """Return whether a path is that of a hidden file, a lock of Excel's, or what macOS adds to an archive."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in PurePath(name).parts)


def canonical_split(name: str) -> str:
    """Return a split's name in lower case, with "validation" for its aliases."""
    name = name.strip().lower()
    return _SPLIT_ALIASES.get(name, name)


def split_of_value(text: str) -> str | None:
    """Return the usual split that a cell or a JSON key names, if any."""
    name = canonical_split(text)
    return name if name in SPLIT_WORDS else _SPLIT_VALUES.get(name)


def split_named_in(name: str) -> str | None:
    """Return the last split that is a word of a file's name or path, if any."""
    words = _SPLIT_WORD.findall(name.lower())
    return canonical_split(words[-1]) if words else None
