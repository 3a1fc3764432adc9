"""The supported families, by the `model_type` of their configs."""

from pathlib import Path

from workers.models.config import Config, read_json
from workers.models.families import gpt2, llama
from workers.models.spec import ModelSpec

FAMILIES = {"gpt2": gpt2.FAMILY, "llama": llama.FAMILY}


def read_spec(folder: Path) -> ModelSpec:
    """Describe the model in `folder` from its `config.json` alone, or raise `ModelError`."""
    config = Config(read_json(folder / "config.json"))
    family = config.choice("model_type", FAMILIES)
    config.require("quantization_config", None)
    return family.read_spec(config)
