"""How a setting reaches the code that uses it: that code's config has a field of the same name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


def setting_for(field: str) -> str:
    """A field may end in its unit, which flags leave out: `step_timeout_s` takes `--step-timeout`."""
    return field.removesuffix("_s")


def fill(config: type[Config], settings: Mapping[str, Any], /, **derived: Any) -> Config:
    """Give each field the setting of its name. `derived` has the fields that are worked out instead."""
    names = {field.name: setting_for(field.name) for field in fields(config)}
    return config(**{field: settings[name] for field, name in names.items() if name in settings} | derived)
