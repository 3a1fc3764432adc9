"""The value of --chat-template: a Jinja file, or the template itself."""

import json
import re
from pathlib import Path

from lockstep.deploy.errors import SettingsError


def read_chat_template(value: str) -> str:
    """Return the template's text once it has compiled, or raise `SettingsError`."""
    from lockstep.cluster.text.template_dialect import compile_template  # Few starts need Jinja in this process.

    is_inline = "{{" in value or "{%" in value
    name, source = ("the template", value) if is_inline else (value, _read_file(Path(value).expanduser()))
    # JSON around a template can be valid Jinja, and would end up in every prompt.
    if re.match(r'\s*\{\s*"', source) and '"chat_template"' in source:
        raise SettingsError(f"--chat-template: {name} is JSON: save its chat_template value as a file of its own")
    try:
        compile_template(source)
    except ValueError as error:
        raise SettingsError(f"--chat-template: {name} is {error}") from None
    if "messages" not in source:
        raise SettingsError(f"--chat-template: {name} never uses `messages`, so it is not a chat template")
    return source


def _read_file(path: Path) -> str:
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise SettingsError(f"--chat-template: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"--chat-template: {path} is not UTF-8 or UTF-16 text") from None
