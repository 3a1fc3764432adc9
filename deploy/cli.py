"""The `lockstep` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.logs import configure_logging
from deploy.errors import ServeError, SettingsError
from deploy.settings import Settings, flag_of, make_settings, read_settings_file
from deploy.vllm_flags import HARMLESS, UNSUPPORTED, without_vllm_flags
from workers.errors import ModelError

_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}


def main(arguments: Sequence[str] | None = None) -> int:
    configure_logging()
    try:
        settings = parse_settings(sys.argv[1:] if arguments is None else arguments)
        from deploy.serve import serve  # After the checks, so that a mistake is reported at once.

        serve(settings)
    except (SettingsError, ModelError) as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 2
    except ServeError as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def parse_settings(arguments: Sequence[str]) -> Settings:
    """Flags outrank the `--config` file, which outranks the environment."""
    flags: dict[str, Any] = vars(_parser().parse_args([_with_dashes(argument) for argument in arguments]))
    if (model := flags.pop("MODEL")) is not None:
        flags["model"] = model
    files = flags.pop("config", [])
    if len(files) > 1:
        raise SettingsError(f"--config is given {len(files)} times: put the settings in one file")
    from_file = read_settings_file(Path(files[0]).expanduser()) if files else {}
    return make_settings(without_vllm_flags(from_file | flags))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lockstep", description="A tensor-parallel LLM server on Ray.")
    serve = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve", help="serve a model", argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    serve.add_argument("MODEL", nargs="?", default=None, help="a Hugging Face name or a folder")
    serve.add_argument("--config", action="append", metavar="FILE", help="A YAML file of these settings.")
    for name, field in Settings.model_fields.items():
        text = (field.description or "").replace("`", "")
        if not field.is_required() and field.default not in (None, []):
            text += f" [{field.default}]"
        how: dict[str, Any] = {"metavar": "X"}
        if field.default == []:
            how |= {"nargs": "+", "action": "extend"}
        elif field.annotation is bool:
            how = {"action": argparse.BooleanOptionalAction}
        serve.add_argument(flag_of(name), *_SHORT_FLAGS.get(name, []), help=text, **how)
    for name in HARMLESS | UNSUPPORTED:
        how = {"action": "store_true"} if name.startswith(("enable", "disable", "trust", "async")) else {}
        serve.add_argument(flag_of(name), *_SHORT_FLAGS.get(name, []), help=argparse.SUPPRESS, **how)
    return parser


def _with_dashes(argument: str) -> str:
    """vLLM also takes --max_model_len."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
