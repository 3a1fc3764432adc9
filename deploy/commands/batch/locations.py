"""What -i and -o name: a path on this machine, or a URL that fsspec opens."""

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lockstep.deploy.commands.clients.terminal import plain_line
from lockstep.deploy.errors import SettingsError

BLOCK_BYTES = 8 * 2**20
_SILENCE_S = 60
_WEB = ("http", "https")
_WRITABLE_BUILT_INS = frozenset({"ftp", "sftp", "ssh", "smb", "hdfs", "arrow_hdfs", "webhdfs", "dbfs"})
"""The rest of fsspec's own file systems are read-only, or are archives, caches or memory."""

_SCHEME = re.compile(r"""[\s'"\u2018\u201c]*([A-Za-z][\w+.-]+):(//|:|[^/]*/)""")
"""It also matches a URL with a slash missing, or with a space or quote before it, which must not become a folder."""
_USER = re.compile(r"(?<=://)(?:[^/?]*:[^?]*|[^/?]*)@")
"""A password may have a slash in it, as AWS secret keys do."""
_QUERY = re.compile(r"[?#][^\s'\"]+")
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""Such a variable may also be a switch, as TOKENIZERS_PARALLELISM=false is."""


@dataclass(frozen=True)
class Url:
    name: str
    """With no user, password or query, so that it can be logged."""
    has_secret: bool
    scheme: str
    filesystem: Any = field(repr=False)
    path: str = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def download(self, file: IO[bytes]) -> None:
        """Fill an empty file, and rewind it."""
        if self.scheme in _WEB:  # One plain GET, which is all that a presigned URL allows.
            self.filesystem.get_file(self.path, path_of(file))
        else:
            with self.filesystem.open(self.path, "rb", block_size=BLOCK_BYTES) as source:
                shutil.copyfileobj(source, file)
        file.seek(0)

    def explain(self, error: Exception) -> str:
        return _explain(error, self.has_secret)


def locate(text: str, flag: str, *, writing: bool = False) -> Path | Url:
    """Raise `SettingsError` for a URL that cannot be opened, or that could not keep an output."""
    if text == "-":
        remedy = "name a file, from which a run can be resumed" if writing else "write /dev/stdin"
        raise SettingsError(f"{flag} does not take -: {remedy}")
    match = _SCHEME.match(text)
    if match is None or (match[2] != "//" and match[1].lower() not in fsspec.available_protocols()):
        return Path(os.path.expanduser(text))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)
    scheme = match[1].lower()
    url = scheme + text[match.end(1) :]
    if scheme in ("file", "local") and match[2] != ":":
        return Path(LocalFileSystem._strip_protocol(url))
    if match.start(1) or match[2] not in ("//", ":"):
        raise SettingsError(f"{flag} looks like a mistyped URL: begin it with {scheme}://, or begin a path with ./")
    name = _without_secrets(url)
    has_secret, name = name != url, plain_line(name)
    try:
        kind = fsspec.get_filesystem_class(scheme)
        if writing:
            _check_lasting(url, name, scheme, kind)
        filesystem, path = fsspec.url_to_fs(url, **(_web_options(url) if scheme in _WEB else {}))
    except SettingsError:
        raise
    except ImportError as error:
        missing = getattr(error.__cause__ or error, "name", None)
        remedy = f". Run `pip install {missing.partition('.')[0]}` where the batch runs" if missing else ""
        raise SettingsError(f"{flag} {name} needs a package that is missing: {error}{remedy}") from None
    except Exception as error:
        if scheme not in fsspec.available_protocols():
            remedy = "use a path, or a URL that fsspec opens, such as s3://, gs:// or az://"
            raise SettingsError(f"{flag} {name} has the unknown scheme {scheme}: {remedy}") from None
        raise SettingsError(f"cannot open {name}: {_explain(error, has_secret)}") from None
    return Path(path) if isinstance(filesystem, LocalFileSystem) else Url(name, has_secret, scheme, filesystem, path)


def path_of(file: IO[bytes]) -> str:
    """Name a temporary file that has been unlinked, for a library that takes only names."""
    return f"/dev/fd/{file.fileno()}"


def _check_lasting(url: str, name: str, scheme: str, kind: type) -> None:
    if "::" in url or (kind.__module__.startswith("fsspec.") and scheme not in _WRITABLE_BUILT_INS):
        raise SettingsError(
            f"-o {name} cannot be written, or would not outlast this run: "
            "use a path, or the plain URL of an object in a store, such as s3://BUCKET/replies.jsonl"
        )
    if "?" in url or url.endswith("/") or "/" not in url.partition("://")[2]:
        raise SettingsError(f"-o {name} must end with the name of an object, as in s3://BUCKET/replies.jsonl")


def _web_options(url: str) -> dict[str, Any]:
    """By default aiohttp gives a whole download five minutes, and rewrites the escapes that a signature covers."""
    import aiohttp  # Few runs need it.

    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
    return {"encoded": "%" in url, "client_kwargs": {"timeout": timeout}}


def _without_secrets(url: str) -> str:
    if -1 < url.find("?") < url.rfind("@"):  # Either a password has a ? in it, or a query has an @.
        return url.partition(":")[0] + "://***"
    return re.sub(r"(?s)\?.+", "?***", _USER.sub("***@", url))


def _explain(error: Exception, has_secret: bool) -> str:
    """Libraries quote a URL whole, in pieces or escaped, so their words are left out if it holds a secret."""
    if isinstance(status := getattr(error, "status", None), int):
        return f"the server answered {status}"
    if isinstance(error, FileNotFoundError):
        return "there is no such object, folder or bucket"
    if has_secret:
        number = getattr(error, "errno", None)
        return type(error).__name__ + (f" ({os.strerror(number)})" if isinstance(number, int) and number > 0 else "")
    text = str(error) or type(error).__name__
    for variable, value in os.environ.items():  # A store may quote the key that it refuses.
        if _SECRET_VARIABLE.search(variable) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return plain_line(_QUERY.sub("?***", _USER.sub("***@", text)))
