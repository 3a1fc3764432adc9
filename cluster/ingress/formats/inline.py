"""The formats whose reply is a thought between two tags, and then text in which a marker opens calls."""

import re
from abc import abstractmethod

from lockstep.cluster.ingress.formats.base import ReplyFormat, ReplySpec, Thinking
from lockstep.cluster.ingress.formats.builder import ReplyBuilder
from lockstep.cluster.ingress.grammar.lark import Lark
from lockstep.cluster.text.cursor import Cursor, Reading

SPACE = " \t\r\n"
_NEWLINES = re.compile(r"\n*")


class NotACallError(Exception):
    """The text at the cursor cannot go on a call. What has been passed and not taken becomes the reply's text."""


class InlineFormat(ReplyFormat):
    reasoning_tags: tuple[str, str] = ("<think>", "</think>")
    opener: str
    inner_markers: tuple[str, ...] = ()
    """Those that come after the opener."""
    is_bare = False
    """Whether calls at the start of a reply need no opener."""

    @abstractmethod
    def read_calls(self, spec: ReplySpec, cursor: Cursor, reply: ReplyBuilder) -> Reading[None]:
        """Read the calls that one opener has opened, or raise `NotACallError`."""

    @abstractmethod
    def calls_grammar(self, spec: ReplySpec, lark: Lark) -> str:
        """Return the expression of all that follows the first opener."""

    def reasons(self, template: str) -> bool:
        return any(tag in template for tag in self.reasoning_tags)

    def thinking_after(self, prompt: str, continued: str) -> Thinking:
        start, end = self.reasoning_tags
        if continued:
            return "begun" if continued.startswith(start) and end not in continued else "never"
        ending = prompt[-64:].rstrip()
        return "begun" if ending.endswith(start) else "never" if ending.endswith(end) else "maybe"

    def markers(self, spec: ReplySpec) -> list[str]:
        of_reasoning = [] if spec.thinking == "never" else [*self.reasoning_tags]
        return [*of_reasoning, self.opener, *self.inner_markers] if spec.tools else of_reasoning

    def read(self, spec: ReplySpec, cursor: Cursor, reply: ReplyBuilder) -> Reading[None]:
        if spec.thinking != "never":
            yield from self._read_thought(cursor, reply)
        if not spec.tools:
            yield from cursor.send_rest(reply.text.append)
            return
        may_be_bare = self.is_bare
        while may_be_bare or (yield from cursor.send_until(self.opener, SPACE, reply.text.append)):
            try:
                yield from cursor.span()
                yield from cursor.accept(self.opener)
                yield from cursor.span()
                yield from self.read_calls(spec, cursor, reply)
                yield from cursor.span()
                cursor.take()
                may_be_bare = self.is_bare
            except NotACallError:
                reply.abandon_call()
                reply.text.append(cursor.take())
                may_be_bare = False

    def grammar(self, spec: ReplySpec, lark: Lark, answer: str | None) -> str:
        rest = self._text_or_calls(spec, lark, answer) if spec.tools else answer
        assert rest, "a reply without tools has a grammar only for its answer"
        return f"{self._thought_grammar(spec, lark)} {lark.rule('reply', rest)}"

    def _read_thought(self, cursor: Cursor, reply: ReplyBuilder) -> Reading[None]:
        """The newlines around a thought are the template's, which puts them back."""
        start, end = self.reasoning_tags
        yield from cursor.span()
        if not (yield from cursor.accept(start)):
            cursor.at = 0
            if not reply.is_reasoning:
                return
        reply.is_reasoning = True
        yield from cursor.span(_NEWLINES)
        cursor.take()
        if (yield from cursor.send_until(end, "\n", reply.reasoning.append)):
            reply.is_reasoning = False
            yield from cursor.span(_NEWLINES)
            for literal in (end, "\n", "\n"):
                yield from cursor.accept(literal)
            cursor.take()

    def _thought_grammar(self, spec: ReplySpec, lark: Lark) -> str:
        if spec.thinking == "never":
            return ""
        start, end = self.reasoning_tags
        rest = lark.text_through(end, "thought") + r' "\n\n"'
        return rest if spec.thinking == "begun" else f"({lark.marker(start)} {rest})?"

    def _text_or_calls(self, spec: ReplySpec, lark: Lark, answer: str | None) -> str:
        opener, calls = lark.marker(self.opener), lark.rule("calls", self.calls_grammar(spec, lark))
        only_calls = f"{opener}? {calls}" if self.is_bare else f"{opener} {calls}"
        if spec.must_call:
            return only_calls
        if answer:
            return f"{only_calls} | {answer}"
        prose_and_opener = lark.text_through(self.opener, "prose")
        if self.is_bare:
            unbraced = lark.rule("UNBRACED", r"PROSE & /\s*[^{\s](?s:.*)/")
            return f"{unbraced}? | {only_calls}"
        return f"PROSE | {prose_and_opener} {calls}"


def one_or_more(spec: ReplySpec, call: str, separator: str) -> str:
    """Return the expression of as many calls as the reply may make."""
    return f"{call} ({separator} {call})*" if spec.parallel_calls else call
