"""Renders a conversation to a prompt, in a sandbox that speaks transformers' dialect of Jinja."""

import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from cluster.ingress.errors import ApiError
from cluster.ingress.text.control_tokens import ControlTokenGuard
from cluster.ingress.text.tokenizer import Tokenizer

RESERVED_VARIABLES = frozenset({"messages", "tools", "documents", "add_generation_prompt"})

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"The chat template is broken at line {error.lineno}: {error.message} "
                "Supply another with --chat-template."
            ) from error
        self._knows_developer = re.search("""["']developer["']""", source) is not None
        self._named_tokens = tokenizer.named_tokens
        self._bos = tokenizer.named_token_id("bos_token")
        self._guard = ControlTokenGuard(tokenizer)

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        """Return text for `encode`, which alone can tell the template's control tokens from a client's."""
        messages = self._guard.hide(messages)
        if not self._knows_developer:
            messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        variables = self._named_tokens | self._guard.hide(variables)
        variables |= {"tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        if continue_final_message:
            return self._run_until_final_content_ends(messages, variables)
        return self._run(messages, variables)

    def encode(self, rendered: str, *, add_special_tokens: bool) -> list[int]:
        tokens = self._guard.encode(rendered, add_special_tokens=add_special_tokens)
        if add_special_tokens and tokens[:2] == [self._bos, self._bos]:
            del tokens[0]
        return tokens

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables, messages=messages)
        except Exception as error:
            # A template is a program, and can fail in any way on a conversation that it did not expect.
            reason = self._guard.reveal(str(error))[:1000]
            raise ApiError(f"The chat template refused the messages: {reason}", param="messages") from error

    def _run_until_final_content_ends(self, messages: list[Message], variables: dict[str, Any]) -> str:
        mark = str(secrets.randbits(128))
        final = messages[-1] | {"content": f"{messages[-1]['content']}{mark} "}
        head, found, tail = self._run([*messages[:-1], final], variables).partition(mark)
        if not found:
            message = "The chat template leaves out the final message, so it cannot be continued."
            raise ApiError(message, param="continue_final_message")
        # A template that took the space after the mark would have trimmed the content as well.
        return head if tail.startswith(" ") else head.rstrip()


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    layout = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
