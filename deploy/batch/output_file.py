"""The output: locked for one run, only ever appended to, and the sole record of what has been done."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from deploy.batch.rows import Receipt, Row, is_torn_row, read_receipt
from deploy.errors import ServeError, SettingsError

logger = logging.getLogger("lockstep")


class OutputFile:
    def __init__(self, path: Path, file: FileIO) -> None:
        self.path, self._file = path, file
        self._torn_at: int | None = None
        self._lacks_newline = False

    def receipts(self) -> Iterator[Receipt]:
        """Read the rows of earlier runs, changing nothing."""
        # On NFS, closing any other descriptor of the file could drop the lock.
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, data in enumerate(reader, 1):
                if (receipt := read_receipt(data)) is not None:
                    self._lacks_newline = not data.endswith(b"\n")
                    yield receipt
                elif is_torn_row(data):
                    self._torn_at = reader.tell() - len(data)
                elif data.strip():
                    raise SettingsError(
                        f"line {number} of {self.path} is not a row that lockstep batch wrote: "
                        "choose another output, or remove the line"
                    )

    def mend(self) -> None:
        """Make the end fit to append to, once the rows are known to be this input's."""
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)
        elif self._lacks_newline:
            self._write(b"\n")

    def append(self, row: Row) -> None:
        self._write(row.encode())

    def sync(self) -> None:
        with self._reporting_failure():
            os.fsync(self._file.fileno())

    def _write(self, data: bytes) -> None:
        with self._reporting_failure():
            while data:
                data = data[self._file.write(data) :]

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._file.close()  # A row that came after a torn one could not be told from it.
            raise ServeError(f"cannot write to {self.path}: {error.strerror}") from None
        except ValueError:
            raise ServeError(f"cannot write to {self.path} any more") from None


@contextmanager
def open_output(path: Path, input_path: Path) -> Iterator[OutputFile]:
    try:
        if path.exists() and not path.is_file():
            raise SettingsError(f"{path} is not a plain file, so a run could not be resumed from it: name a file")
        if path.exists() and path.samefile(input_path):
            raise SettingsError(f"{path} is both the input and the output: choose another output")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, "a+")
    except OSError as error:
        raise SettingsError(f"cannot write to {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"another run is writing to {path}: wait for it, or choose another output") from None
        except OSError as error:
            logger.warning("cannot lock %s (%s): see that no other run writes to it", path, error.strerror)
        yield OutputFile(path, file)


def warn_if_temporary(path: Path) -> None:
    """Ray unpacks a job's `--working-dir` under these two folders, and runs the job there."""
    if "/runtime_resources/working_dir_files/" in str(resolved := path.resolve()):
        logger.warning(
            "%s is in this Ray job's temporary working folder, which Ray deletes and the next job will not see: "
            "give -o an absolute path on storage that lasts",
            resolved,
        )
