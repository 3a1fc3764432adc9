"""Only distilgpt2 and GPT-2 are sure to be on the hub, which may be a mirror. This tells whether another is.

It uses none of Lockstep's code, so that no bug of ours can skip a test.
"""

import functools
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

_FILES = ["config.json", "tokenizer.json", "model.safetensors"]


@functools.cache
def why_missing(name):
    """Return None if the model is in the cache or can be fetched. A hub that is broken or unreachable raises."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(cause, OfflineModeIsEnabled):
            return f"{name} is not in the cache, and HF_HUB_OFFLINE is set"
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            return f"the hub does not serve {name}: it answers {cause.response.status_code}"
        raise
    absent = [file for file in _FILES if not (folder / file).exists()]
    return f"neither the cache nor the hub has {absent[0]} of {name}" if absent else None


def require(name):
    """Skip the test without the model, in CI too."""
    if reason := why_missing(name):
        pytest.skip(reason)
