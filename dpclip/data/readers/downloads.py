"""Fetching a file of the Hub from the byte where a cut left it. The Hub's client starts anew in each process."""

import hashlib
import logging
from pathlib import Path
from time import sleep
from typing import Any

from huggingface_hub import HfFileSystem, constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from dpclip.utils.errors import UserError, explaining, first_line
from dpclip.utils.hub import status_of

logger = logging.getLogger(__name__)
_RETRY_SECONDS = (1, 2, 4, 8, 15)  # after attempts in a row that brought nothing


def fetch(address: str, copy: Path) -> Path:
    """Complete `copy` to the file at `address`, an hf:// one, and return it. What came in pieces is verified."""
    hub = HfFileSystem()
    info, url = hub.info(address), hub.url(address)
    is_resumed = is_in_pieces = copy.exists()
    copy.touch()
    waits = list(_RETRY_SECONDS)
    while (before := copy.stat().st_size) < info["size"]:
        is_in_pieces |= before > 0
        try:
            _append(url, copy)
            if copy.stat().st_size < info["size"]:
                raise ConnectionError("the file ends early")
        except UserError:
            raise
        except Exception as error:  # the HTTP client's errors share no base class
            if status_of(error):  # the client has retried those that may pass
                raise
            if copy.stat().st_size > before:
                waits = list(_RETRY_SECONDS)
            elif waits:
                logger.warning("The download was cut (%s). Trying again in %d s.", first_line(error), waits[0])
                sleep(waits.pop(0))
            else:
                raise UserError(
                    f"The download of {address} was cut ({first_line(error)}). Check the network connection, and "
                    "repeat the command: it goes on from there."
                ) from error
    if not is_in_pieces or _matches(copy, info):
        return copy
    copy.unlink()
    if is_resumed:  # a crash may have left holes in it
        return fetch(address, copy)
    raise UserError(f"The download of {address} does not match its checksum: it may have changed. Repeat the command.")


def _matches(copy: Path, info: dict[str, Any]) -> bool:
    """The Hub states the SHA-256 of a large file, and git's id of any other."""
    lfs = info.get("lfs")
    digest = hashlib.sha256() if lfs else hashlib.sha1(b"blob %d\0" % info["size"], usedforsecurity=False)
    with copy.open("rb") as file:
        hashlib.file_digest(file, lambda: digest)
    return bool(digest.hexdigest() == (lfs["sha256"] if lfs else info["blob_id"]))


def _append(url: str, copy: Path) -> None:
    headers = build_hf_headers() | {"Range": f"bytes={copy.stat().st_size}-", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()) as response:
        hf_raise_for_status(response)
        with (  # the client's errors are no OSErrors
            explaining(OSError, f"Cannot write to {copy.parent}", "Free some space, or give another --cache-dir."),
            copy.open("ab" if response.status_code == 206 else "wb") as file,  # a proxy may send the whole file
        ):
            for chunk in response.iter_bytes():
                file.write(chunk)
                file.flush()
