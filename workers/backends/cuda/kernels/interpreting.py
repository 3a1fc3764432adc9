"""Sparing Triton's interpreter two chores that change no result, and take over half of its time."""

from dataclasses import replace
from typing import Any

from triton.runtime import interpreter

# It computes each integer twice to see if it overflows, and then reports that only when debugging.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)

_patched_modules: set[str] = set()
"""Triton's own modules that have had a function called in this launch."""


def _call_tritons_own(function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Functions such as `tl.sum` see the language under another name, which needs patching once in a launch."""
    if function.fn.__module__ not in _patched_modules:
        _patched_modules.add(function.fn.__module__)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


interpreter.InterpretedFunction.__call__ = _call_tritons_own


class Interpreted(interpreter.InterpretedFunction):  # type: ignore[misc]
    def run(self, *arguments: Any, **options: Any) -> Any:
        _patched_modules.clear()
        return super().run(*arguments, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Be called by a kernel. Its launch has patched `triton.language`, which Triton would do again each time."""
        return self.rewrite()(*arguments, **options)
