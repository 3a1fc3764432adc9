"""Builds the Lark grammar of a whole reply, around the grammars of its answer and its tools' arguments."""

import re
from collections.abc import Mapping
from dataclasses import replace

import llguidance

from lockstep.cluster.ingress.grammar.parts import Part, literal


class Lark:
    """Its methods return expressions, and keep the rules and parts that those refer to."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the markers that are tokens of their own."""
        self._token_ids = token_ids
        self._rules: list[str] = []
        self._included: list[Part] = []

    def rule(self, name: str, expression: str) -> str:
        self._rules.append(f"{name}: {expression}")
        return name

    def include(self, part: Part) -> str:
        name = f"part_{len(self._included)}"
        self._included.append(replace(part, definition={"name": name} | part.definition))
        return f"@{name}"

    def marker(self, marker: str) -> str:
        return f"<[{self._token_ids[marker]}]>" if marker in self._token_ids else literal(marker)

    def text_through(self, marker: str, name: str) -> str:
        """Return any text up to and with the first `marker`. `name`, in capitals, becomes text without it."""
        pattern = llguidance.regex_to_lark(re.escape(marker))
        without_marker = self.rule(name.upper(), f"/(?s:.*)/ & ~/(?s:.*){pattern}(?s:.*)/")
        if marker in self._token_ids:
            return f"{without_marker} {self.marker(marker)}"
        self.rule(f"{name}[lazy]", f"/(?s:.*){pattern}/")
        return name

    def parts(self, start: str, field: str) -> list[Part]:
        """Return the grammar that starts with `start`, and then those that it includes."""
        source = "\n".join([f"start: {start}", *self._rules])
        return [Part({"lark_grammar": source}, field, "the reply"), *self._included]
