"""Fetching a gzipped file whose content is known."""

import gzip
import hashlib
import http.client
import os
import urllib.request
import uuid
import zlib
from pathlib import Path
from typing import NamedTuple

from singa.errors import DataError

_TIMEOUT_SECONDS = 60


class Content(NamedTuple):
    """Of the file once it is unpacked, which is the same however a mirror has packed it."""

    size: int
    sha256: str

    def is_in(self, path: Path) -> bool:
        try:
            with gzip.open(path) as file:
                return hashlib.sha256(file.read(self.size + 1)).hexdigest() == self.sha256
        except (OSError, EOFError, zlib.error):
            return False


def fetch(url: str, path: Path, content: Content) -> None:
    """`path` changes only if the download is whole and right."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            partial.write_bytes(response.read(2 * content.size + 1024))
        if not content.is_in(partial):
            raise DataError(f"{url}: the checksum is wrong")
        os.replace(partial, path)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"{url}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
