"""Which files of a downloaded Hub repository are its data. What would differ from the Hub's choice is refused."""

import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS, sanitize_patterns
from huggingface_hub import DatasetCard

from dpclip.data.names import SPLIT_WORDS, canonical_split, is_image_name, split_named_in
from dpclip.data.readers import shards
from dpclip.utils.errors import UserError, first_line, listing

_PLAIN_SETTINGS = {"config_name", "default", "description", "version", "drop_labels", "data_files"}
_ARCHIVES = (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".lz4")
_HUB_SPLITS = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
_HUB_WORD = re.compile(rf"(?<![^{NON_WORDS_CHARS}/])({'|'.join(_HUB_SPLITS)})(?=[{NON_WORDS_CHARS}/])")


def refusal(repo_id: str, cause: str, remedy: str = "pass the folder or files that are meant") -> str:
    return (
        f"Cannot train on {repo_id} as it is: {cause}. "
        f"Download it (hf download {repo_id} --repo-type dataset --local-dir FOLDER), and {remedy}."
    )


def files_by_card(repo_id: str, folder: Path, files: Sequence[str]) -> dict[str, list[str]]:
    """The files that the card names for each split. Empty if it names none."""
    try:
        card = DatasetCard.load(folder / "README.md").data.to_dict() if "README.md" in files else {}
        configs = card.get("configs") or [{}]
        defaults = [c for c in configs if len(configs) == 1 or c.get("default") or c["config_name"] == "default"]
        config: dict[str, Any] = defaults[0] if len(defaults) == 1 else {}
        patterns = sanitize_patterns(config["data_files"]) if "data_files" in config else {}
        named = {str(split): _matching(globs, folder, files) for split, globs in patterns.items()}
    except Exception as error:  # from YAML, or from a value of the wrong type
        raise UserError(refusal(repo_id, f"its card cannot be read ({first_line(error)})")) from error
    if len(defaults) != 1:
        raise UserError(refusal(repo_id, "its card has several configs, and no one default"))
    if settings := sorted(config.keys() - _PLAIN_SETTINGS):
        raise UserError(refusal(repo_id, f"its card sets {listing(settings)}, which dpclip does not follow"))
    if (folder / ".huggingface.yaml").exists():
        raise UserError(refusal(repo_id, "it has a .huggingface.yaml, which dpclip does not follow"))
    if "'class_label'" in repr(card.get("dataset_info")) and (named or not any(map(is_image_name, files))):
        # Integers would count the lines of --labels, which may be in another order.
        remedy = "pass it with --labels, listing all of the card's classes in their order"
        raise UserError(refusal(repo_id, "its class names are in its card alone", remedy))
    for name in (name for names in named.values() for name in names) if named else files:
        if name.lower().endswith(_ARCHIVES) and not name.lower().endswith(shards.SUFFIXES):
            raise UserError(refusal(repo_id, f"dpclip cannot read the archive {name!r}", "unpack it, and pass that"))
    return named


def _matching(patterns: Iterable[str], folder: Path, files: Sequence[str]) -> list[str]:
    matches = (glob.glob(pattern, root_dir=folder, recursive=True) for pattern in patterns)  # noqa: PTH207
    found = {Path(match).as_posix() for some in matches for match in some}
    return [name for name in files if name in found]


def root_of_splits(repo_id: str, tables: Sequence[str], images: Sequence[str]) -> str:
    """The subfolder to read. The Hub knows more names for splits than we do, and finds them at any depth."""
    ours = {table: split_named_in(table) for table in tables}
    root = ""
    if not tables:
        places = {name: _split_folder(name) for name in images}
        root, *rivals = sorted({above for above, _ in places.values()}) or [""]
        if rivals:  # so one more image can bring a refusal, but never another root
            raise UserError(refusal(repo_id, f"it has splits in {rivals[0]!r}, and images outside them"))
        ours = {name: split for name, (_, split) in places.items()}
    elif not any(ours.values()) and Path(tables[0]).stem == "metadata":  # the Hub then goes by the images' names
        ours |= dict.fromkeys(images)
    for name, split in ours.items():
        if (theirs := {_HUB_SPLITS[word] for word in _HUB_WORD.findall(name)}) and split not in theirs:
            cause = f"the Hub puts {name!r} in the split {min(theirs)!r}, and dpclip would not"
            raise UserError(refusal(repo_id, cause))
    return root


def _split_folder(name: str) -> tuple[str, str | None]:
    """The path above the first folder that names a split, and that split."""
    parents = name.split("/")[:-1]
    for depth, split in enumerate(map(canonical_split, parents)):
        if split in SPLIT_WORDS:
            return "/".join(parents[:depth]), split
    return "", None
