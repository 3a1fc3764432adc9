"""Two made-up formats of the kinds that Lockstep lacks. Each uses only what a file in `formats/` could."""

import json
import re

from lockstep.cluster.ingress.formats.base import ReplyFormat, to_json
from lockstep.cluster.ingress.formats.inline import InlineFormat, NotACallError, one_or_more
from lockstep.cluster.ingress.formats.json_calls import JsonCallReader
from lockstep.cluster.ingress.grammar.parts import Part, arguments_part, json_definition, literal

WORD, VALUE = re.compile(r"\w*"), re.compile(r"[^<]*")


def properties_of(tool):
    return (tool.parameters or {}).get("properties", {})


class Xml(InlineFormat):
    """`<call>NAME<KEY>VALUE</>...</call>`. Only the tool's schema tells a string from a number."""

    name = "xml"
    reasoning_tags = ("[THINK]", "[/THINK]")
    opener = "<call>"
    inner_markers = ("</call>",)

    def matches(self, template):
        return self.opener in template

    def read_calls(self, spec, cursor, reply):
        if (tool := spec.tools.get((yield from cursor.span(WORD)))) is None:
            raise NotACallError
        arguments = {}
        while not (yield from cursor.accept("</call>")):
            yield from cursor.accept("<")
            if (key := (yield from cursor.span(WORD))) not in properties_of(tool):
                raise NotACallError
            yield from cursor.accept(">")
            value = yield from cursor.span(VALUE)
            arguments[key] = value if properties_of(tool)[key]["type"] == "string" else json.loads(value)
            yield from cursor.accept("</>")
        reply.begin_call(tool.name)
        reply.add_arguments(to_json(arguments))
        reply.end_call()

    def calls_grammar(self, spec, lark):
        def value(schema):
            if schema["type"] == "string":
                return "/[^<]+/"
            return lark.include(Part(json_definition(schema, is_exact=True), "tools", "an argument"))

        def call(tool):
            pairs = [f'{literal(f"<{key}>")} {value(schema)} "</>"' for key, schema in properties_of(tool).items()]
            return " ".join([literal(tool.name), *pairs, lark.marker("</call>")])

        return one_or_more(spec, lark.rule("call", " | ".join(map(call, spec.tools.values()))), lark.marker("<call>"))

    def write_calls(self, calls):
        return "".join(
            f"<call>{name}{''.join(f'<{key}>{value}</>' for key, value in arguments.items())}</call>"
            for name, arguments in calls
        )


class Channels(ReplyFormat):
    """`<|channel|>NAME<|message|>...`, where the name is `analysis`, `final` or a tool's. Even plain text has one."""

    name = "channels"

    def matches(self, template):
        return "<|channel|>" in template

    def reasons(self, template):
        return True

    def thinking_after(self, prompt, continued):
        return "maybe"

    def markers(self, spec):
        return ["<|channel|>", "<|message|>"]

    def read(self, spec, cursor, reply):
        while (yield from cursor.accept("<|channel|>")):
            channel = yield from cursor.span(WORD)
            yield from cursor.accept("<|message|>")
            cursor.take()
            reply.is_reasoning = channel == "analysis"
            if channel in spec.tools:
                yield from JsonCallReader(spec, cursor, reply).named_call(channel)
            else:
                pieces = reply.reasoning if reply.is_reasoning else reply.text
                yield from cursor.send_until("<|channel|>", "", pieces.append)

    def grammar(self, spec, lark, answer):
        def message(channel, content):
            return f"{literal(channel)} {lark.marker('<|message|>')} {content}"

        thought = message("analysis", lark.text_through("<|channel|>", "thought"))
        endings = [message(name, lark.include(arguments_part(tool))) for name, tool in spec.tools.items()]
        endings += [] if spec.must_call else [message("final", answer or "THOUGHT")]
        return f"{lark.marker('<|channel|>')} ({thought})? ({' | '.join(endings)})"

    def write_calls(self, calls):
        return "".join(f"<|channel|>{name}<|message|>{to_json(arguments)}" for name, arguments in calls)
