"""The checkpoint file: a zip of a manifest, with a tree for each rank, and the distinct arrays.

The shards of each rank but the first are in a zip of their own beside it.
"""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from singa._io import archives
from singa._io.atomic import replacing
from singa._portable.tree import Arrays, arrays_in, decode, key_of
from singa.checkpoint import version1
from singa.checkpoint.resizing import Resizing
from singa.errors import DataError

FORMAT, VERSION = "singa checkpoint", 2
MANIFEST, SHARDS = "manifest.json", "shards.json"

LONGEST_MANIFEST = 256 << 20
MOST_EXTRA_ELEMENTS = 2**32
"""How many elements a rank's part may declare, beyond 16 for each of the model's."""

_SHARD_FILE = re.compile(r"([^/]+)\.[0-9a-f]{32}\.shards")


def write_shards(path: Path, arrays: Arrays) -> str:
    """Returns the file's name, which follows its contents: the last checkpoint keeps its own."""
    name = f"{path.name[:100]}.{hashlib.sha256(''.join(arrays).encode()).hexdigest()[:32]}.shards"
    with replacing(_folder(path) / name) as file, archives.create(file) as archive:
        for key, array in arrays.items():
            archives.write_array(archive, key, array)
    return name


def write(
    path: Path,
    trees: list[Any],
    arrays: Iterable[tuple[str, NDArray[Any]]],
    shards: list[str | None],
    keep: int,
) -> None:
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "ranks": trees})
    if len(manifest) > LONGEST_MANIFEST:
        raise DataError(f"checkpoint: over {LONGEST_MANIFEST >> 20} MiB of lists; use arrays")
    with replacing(path) as file:
        with archives.create(file) as archive:
            archive.writestr(MANIFEST, manifest)
            if any(shards):
                archive.writestr(SHARDS, json.dumps(shards))
            for key, array in arrays:
                archives.write_array(archive, key, array)
        for rank, name in enumerate(shards):
            if name and not (_folder(path) / name).exists():
                raise DataError(
                    f"checkpoint: rank 0 does not see rank {rank}'s {name}. Sharded state needs a"
                    " file system that all ranks share."
                )
        _keep_older(Path(os.path.realpath(path)), keep)
    _remove_unused_shards(path)


def _folder(path: Path) -> Path:
    return Path(os.path.realpath(path)).parent


def _keep_older(path: Path, keep: int) -> None:
    """The file that is about to be replaced becomes PATH.1, and so on. PATH itself never goes."""
    if keep == 1 or not path.exists():
        return
    older = [path.with_name(f"{path.name}.{age}") for age in range(keep - 1, 0, -1)]
    for target, source in pairwise(older):
        with suppress(FileNotFoundError):
            source.replace(target)
    older[-1].unlink(missing_ok=True)
    try:
        os.link(path, older[-1])
    except OSError:  # The file system has no hard links.
        with replacing(older[-1]) as copy, path.open("rb") as original:
            shutil.copyfileobj(original, copy)


def _remove_unused_shards(path: Path) -> None:
    """Those that no checkpoint in the folder names, whatever it is called by now."""
    with suppress(OSError):
        folder = _folder(path)
        names = {name: _SHARD_FILE.fullmatch(name) for name in os.listdir(folder)}
        unused = {name for name, match in names.items() if match and match[1] == path.name[:100]}
        for name in (name for name, match in names.items() if unused and not match):
            if (folder / name).is_file():
                with suppress(DataError, TypeError), archives.reading(folder / name) as archive:
                    unused -= set(archives.read_json(archive, SHARDS, LONGEST_MANIFEST))
        for name in unused:
            (folder / name).unlink()


@contextmanager
def opened(path: Path, model_size: int) -> Iterator["Saved"]:
    with archives.reading(path) as archive, ExitStack() as others:
        try:
            yield Saved(archive, 16 * model_size + MOST_EXTRA_ELEMENTS, _folder(path), others)
        except DataError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise DataError(f"its manifest is malformed ({error!r:.200})") from None


class Saved:
    def __init__(self, archive: Any, limit: int, folder: Path, others: ExitStack) -> None:
        if MANIFEST not in archive.namelist():
            raise DataError("it is not a checkpoint; Model.load_states reads those of save_states")
        manifest = archives.read_json(archive, MANIFEST, LONGEST_MANIFEST)
        match manifest:
            case {"format": str(kind), "version": int(version)} if kind == FORMAT:
                if not 1 <= version <= VERSION:
                    raise DataError(
                        f"it has format version {version}; this release reads 1 to {VERSION}"
                    )
            case _:
                raise DataError(f"its {MANIFEST} is not that of a checkpoint")
        self._version, self._trees = version, list(manifest["ranks"])
        for tree in self._trees:
            total = 0
            for _, _, shape, _ in arrays_in(tree):
                if (total := total + math.prod(shape)) > limit:
                    raise DataError(f"it declares the shape {shape}; the limit is {limit} in all")
        self._archive, self._homes = archive, dict[str, Any]()
        if SHARDS in archive.namelist():
            for name in filter(None, archives.read_json(archive, SHARDS, LONGEST_MANIFEST)):
                if not (_SHARD_FILE.fullmatch(name) and (folder / name).exists()):
                    raise DataError(f"its shards {name!r:.200} are not beside it")
                other = others.enter_context(archives.open_zip(folder / name))
                self._homes |= dict.fromkeys(other.namelist(), other)
        self.digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()

    def other_modes(self, modes: Mapping[str, list[Any]]) -> list[str]:
        """The names of the optimizers that were saved with another strategy than they have."""
        saved = decode(dict(self._trees[0]["dict"]).get("modes", {"dict": []}), self._read)
        return [name for name, mode in modes.items() if saved.get(name, ["Dense", None]) != mode]

    def state_of(self, rank: int, twins: Sequence[int], switched: bool) -> dict[str, Any]:
        """`twins` has for each rank the first of those that must be like it.

        If the strategy is `switched`, it is as with another number of ranks.
        """
        parts, state = [dict(tree["dict"]) for tree in self._trees], {}
        saved = [part.pop("twin", number) for number, part in enumerate(parts)]
        fits = len(twins) == len(saved) and saved == [saved[each] for each in twins]
        resizing = Resizing(self._read, rank, switched or not fits)
        for name, first in parts[0].items():
            trees = [part[name] for part in parts]
            if name in ("random", "extra"):
                # A new rank must not repeat rank 0's random numbers.
                state[name] = resizing.own(trees, None if name == "random" else first)
            else:
                state[name] = resizing.value(trees)
        return version1.migrated(state) if self._version == 1 else state

    def _read(self, entry: list[Any]) -> NDArray[Any]:
        key, dtype, shape = entry
        home = self._homes.get(f"{key}.npy", self._archive)
        array = archives.read_array(home, key, math.prod(shape))
        if (array.dtype.name, list(array.shape), key_of(array)) != (dtype, shape, key):
            raise DataError(f"its array {key} is not the one that the manifest describes")
        return array
