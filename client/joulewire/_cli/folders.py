"""`joulewire run` over a folder: one run for each tensor file in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from joulewire._files import write
from joulewire._files.formats import FORMATS
from joulewire_protocol.errors import RequestError, StorageError
from joulewire_protocol.tensors import BFLOAT16


def batches(words: Sequence[str]) -> dict[str, list[str]] | None:
    """The inputs of each run, by its name; None if no input is a folder.

    Each file takes its folder's place. Several folders are paired by their files' names.
    """
    folders = {word: _files_in(Path(word)) for word in words if Path(word).is_dir()}
    if not folders:
        return None
    names = sorted(set().union(*folders.values()))
    for word, files in folders.items():
        if missing := [name for name in names if name not in files]:
            raise RequestError(f"{word} has no file named {missing[0]}, which another folder has")
    return {
        name: [str(folders[word][name]) if word in folders else word for word in words]
        for name in names
    }


def _files_in(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        wanted = path.suffix.lower() in FORMATS and not path.name.startswith(".")
        if wanted and files.setdefault(path.stem, path) != path:
            raise RequestError(f"{files[path.stem]} and {path} share a name; rename one")
    if not files:
        raise RequestError(f"{folder} holds no {', '.join(FORMATS)} file")
    return files


def make_output_folder(folder: Path, words: Sequence[str]) -> None:
    if any(folder.resolve() == Path(word).resolve() for word in words):
        raise RequestError(f"the outputs would replace the inputs in {folder}; give another -o")
    if folder.suffix.lower() in FORMATS:
        raise RequestError("with a folder of inputs, -o names a folder too")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the folder {folder}: {error.strerror}") from None


def write_into(folder: Path, name: str, outputs: dict[str, Any]) -> None:
    suffix = ".npy" if len(outputs) == 1 else ".npz"
    if any(array.dtype == BFLOAT16 for array in outputs.values()):
        suffix = ".jwb"
    write(folder / f"{name}{suffix}", outputs)
