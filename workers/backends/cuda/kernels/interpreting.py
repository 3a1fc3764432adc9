"""Sparing Triton's interpreter two chores that change no result, and take nearly half of its time."""

from dataclasses import replace
from typing import Any

from triton.runtime import interpreter

# It computes each integer twice to see if it overflows, and then reports that only when debugging.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


class Interpreted(interpreter.InterpretedFunction):  # type: ignore[misc]
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Be called by a kernel. Its launch has patched `triton.language`, which Triton would do again each time."""
        return self.rewrite()(*arguments, **options)
