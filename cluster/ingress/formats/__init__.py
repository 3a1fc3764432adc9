"""Reply formats: how models write reasoning and tool calls. A new format is a file here and a line in `FORMATS`."""

from lockstep.cluster.ingress.formats import hermes, llama3_json, mistral
from lockstep.cluster.ingress.formats.base import ReplyFormat, ReplySpec

FORMATS: list[ReplyFormat] = [
    mistral.NamedCalls(),
    mistral.ListedCalls(),
    hermes.Hermes(),
    llama3_json.Llama3Json(),
]
"""The first that matches a chat template is chosen."""

FALLBACK_FORMAT: ReplyFormat = hermes.Hermes()
"""The prompt explains this one to a model whose template matches none."""

PLAIN_TEXT = ReplySpec(format=FALLBACK_FORMAT)


def parser_names() -> list[str]:
    """Return the values of `--tool-call-parser`."""
    return ["auto", *sorted({one.name for one in FORMATS})]


def choose_format(parser: str, template: str) -> ReplyFormat | None:
    """Return the format of `--tool-call-parser`. For `auto` it is the template's, if that is one of ours.

    Where several have the parser's name, the template chooses among them, and the last is the default.
    """
    named = [one for one in FORMATS if parser in ("auto", one.name)]
    return next((one for one in named if one.matches(template)), None if parser == "auto" else named[-1])
