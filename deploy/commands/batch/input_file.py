"""The input as lines of text, however it was saved."""

import codecs
import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lockstep.deploy.commands.batch.locations import Url
from lockstep.deploy.errors import SettingsError

MAX_LINE_CHARS = 64 * 2**20
UNDECODABLE = "\udcff"
"""Stands for bytes that are not text. No valid text decodes to half of a surrogate pair."""

_AROUND_A_LINE = " \t\n\ufeff\x1a"
"""Joined files have a BOM in the middle, and Windows' `copy` ends them with Ctrl-Z."""
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"PAR1": "Parquet"}

codecs.register_error("lockstep.mark", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class Line:
    number: int
    """As an editor counts."""
    position: int
    """Among the lines that are not blank, from 1."""
    text: str
    is_cut: bool
    """It was longer than the limit, and `text` is its start."""

    @property
    def digest(self) -> str:
        """Outputs store this and `position`, so neither may ever be worked out differently."""
        return hashlib.sha256(self.text.encode("utf-8", "surrogatepass")).hexdigest()[:16]


class InputFile:
    def __init__(self, name: str, text: IO[str]) -> None:
        self.name, self._text = name, text

    def lines(self) -> Iterator[Line]:
        """Read from the start. Only one reading can be under way."""
        self._text.seek(0)
        number = position = 0
        while chunk := self._text.readline(MAX_LINE_CHARS + 1):
            number += 1
            text, is_cut = chunk.strip(_AROUND_A_LINE), len(chunk) > MAX_LINE_CHARS and not chunk.endswith("\n")
            while is_cut and chunk and not chunk.endswith("\n"):
                chunk = self._text.readline(MAX_LINE_CHARS)
            if text or is_cut:
                position += 1
                yield Line(number, position, text, is_cut)


@contextmanager
def open_input(path: Path | Url) -> Iterator[InputFile]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(_download(path) if isinstance(path, Url) else path.open("rb"))
            if not file.seekable():  # It is read twice: to be checked against the output, and to be run.
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            start = file.read(4)
        except OSError as error:
            raise SettingsError(f"cannot read {path}: {error.strerror}") from None
        for magic, kind in _PACKED.items():
            if start.startswith(magic):
                raise SettingsError(f"{path} is a {kind} file: unpack it to JSONL text first")
        yield InputFile(str(path), io.TextIOWrapper(file, json.detect_encoding(start), errors="lockstep.mark"))


@contextmanager
def _download(url: Url) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        try:
            url.download(file)
        except Exception as error:  # Each store's library has errors of its own.
            raise SettingsError(f"cannot read {url}: {url.explain(error)}") from None
        yield file
