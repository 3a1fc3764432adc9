"""Decides whether a reply is held to a grammar, and has its format write that grammar."""

from collections.abc import Mapping

from lockstep.cluster.ingress.conversation import Constraint
from lockstep.cluster.ingress.formats.base import ReplySpec
from lockstep.cluster.ingress.grammar.lark import Lark
from lockstep.cluster.ingress.grammar.parts import Part, answer_part


def write_grammar(constraint: Constraint | None, spec: ReplySpec, token_ids: Mapping[str, int]) -> list[Part]:
    """Return the parts, the one that starts first, or none if the reply is free.

    `token_ids` has the markers that are tokens of their own.
    """
    answer = answer_part(constraint) if constraint and not spec.must_call else None
    if not (answer or spec.must_call or any(tool.strict for tool in spec.tools.values())):
        return []
    if answer and not spec.markers:
        return [answer]
    lark = Lark(token_ids)
    start = spec.format.grammar(spec, lark, lark.include(answer) if answer else None)
    return lark.parts(start, answer.field if answer and not spec.tools else "tools")
