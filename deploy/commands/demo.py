"""What `make serve` runs without a MODEL: `python -m lockstep.deploy.commands.demo serve [FLAG...]`, from a checkout.

It serves a small chat model, or distilgpt2 where the hub does not offer that one.
"""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from lockstep.deploy.commands import cli
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.workers.errors import ModelError
from lockstep.workers.loading.checkpoint import SINGLE_FILE
from lockstep.workers.loading.hub import fetch_weights, pin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK = "distilbert/distilgpt2"
FALLBACK_FOLDER = Path(__file__).with_name("distilgpt2")
"""It holds a chat template, and defaults that end a reply, which this model seldom does itself."""


def with_model(flags: Sequence[str]) -> list[str]:
    """Return the arguments of `lockstep`. A model or a revision that `flags` name is never replaced."""
    arguments = ["serve", "--model", MODEL, *flags]
    try:
        settings = cli.parse_settings(arguments)
    except SettingsError:
        return arguments  # The command reports it.
    if settings.model != MODEL or MODEL in " ".join(flags) or settings.revision or not _is_missing(settings):
        return arguments
    print(
        f"lockstep: {MODEL} is not in the cache, and the hub does not offer it now. Serving {FALLBACK} instead, "
        "with a plain chat template. It was not trained to chat, so expect rambling replies. "
        "To choose a model: make serve MODEL=NAME",
        file=sys.stderr,
    )
    arguments = ["serve", "--model", FALLBACK, *flags]
    if settings.chat_template is None:
        arguments += ["--chat-template", str(FALLBACK_FOLDER / "chat_template.jinja")]
    if settings.generation_config == "auto":
        arguments += ["--generation-config", str(FALLBACK_FOLDER)]
    return arguments


def _is_missing(settings: Settings) -> bool:
    """A cache can hold a model's description without its weights, so this fetches both."""
    try:
        source = pin(settings.model, None, settings.download_dir)
        return settings.load_format != "dummy" and not (fetch_weights(source) / SINGLE_FILE).exists()
    except ModelError as error:
        return isinstance(error.__cause__, HfHubHTTPError | LocalEntryNotFoundError)


if __name__ == "__main__":
    try:
        chosen = with_model(sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(cli.main(chosen))
