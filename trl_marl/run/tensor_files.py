"""Files of tensors and plain data. Reading one never runs code from it."""

import copy
import hashlib
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trl_marl.run.files import atomic_write


class DamagedFileError(Exception):
    """A file is missing, cut short or altered, or holds more than tensors and plain data."""


class _HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.flush = file, file.flush
        self.hash = hashlib.sha256()
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = error
            raise


def save_tensors(data: Any, path: Path) -> str:
    """Write atomically, and return the file's SHA-256."""
    with atomic_write(path) as file:
        writer: Any = _HashingWriter(file)
        try:
            torch.save(_trimmed(data), writer)
        except RuntimeError:
            if writer.error is None:
                raise
            raise writer.error from None  # torch.save hides a full disk behind its own error.
    return writer.hash.hexdigest()


def _trimmed(data: Any) -> Any:
    """``torch.save`` writes all of a view's storage: for a young replay buffer, mostly nothing."""
    if isinstance(data, dict):
        trimmed = copy.copy(data)  # A module's state_dict has attributes too.
        trimmed.update({key: _trimmed(value) for key, value in data.items()})
        return trimmed
    if type(data) in (list, tuple):
        return type(data)(map(_trimmed, data))
    if not isinstance(data, torch.Tensor):
        return data
    data = data.detach().as_subclass(torch.Tensor)  # A memory-mapped one would pickle its class.
    if data.untyped_storage().nbytes() <= data.nbytes:
        return data
    if not data.is_contiguous() or not data.numel():
        return data.clone()
    start = data.storage_offset() * data.element_size()
    return data.new_empty(0).set_(
        data.untyped_storage()[start : start + data.nbytes], 0, data.shape
    )


def check_sha256(path: Path, expected: str) -> None:
    try:
        with open(path, "rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DamagedFileError(f"cannot read {path.name}: {error.strerror}") from None
    if found != expected:
        raise DamagedFileError(f"the checksum of {path.name} is wrong")


def check_crc(path: Path) -> None:
    """Check the CRC-32 that ``torch.save`` gives each record, and ``torch.load`` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            altered = archive.testzip()
    except Exception as error:  # A broken archive fails in many ways.
        raise DamagedFileError(f"{path.name} is not a whole torch file ({error})") from None
    if altered:
        raise DamagedFileError(f"a checksum in {path.name} is wrong")


def load_tensors(path: Path, mmap: bool = False) -> Any:
    """The content, on the CPU; with ``mmap``, a buffer is not held in memory a second time."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise DamagedFileError(f"{path.name} holds more than tensors and plain data") from None
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise DamagedFileError(f"cannot read {path.name}: {error}") from None
