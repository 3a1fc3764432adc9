"""A format that is added to the list is chosen, prompted, parsed and forced with no other change."""

import llguidance
import orjson
import pytest
from tokenizers import Tokenizer as Pipeline

from lockstep.cluster.ingress import formats
from lockstep.cluster.ingress.apis.openai import chat
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.cluster.ingress.job import Usage
from lockstep.cluster.ingress.outputs.choice import Choice
from lockstep.cluster.protocol.request import Output
from lockstep.cluster.text.loading import load_tokenizer
from lockstep.cluster.text.tokenizer import Tokenizer
from tests.ingress.dialects import TOOLS, calls_in
from tests.ingress.formats.new_formats import Channels, Xml
from tests.ingress.serving import HELLO, config_for

SPECIAL = ["<call>", "</call>", "[THINK]", "[/THINK]", "<|channel|>", "<|message|>"]
CALL, WRONG_CALL = ("weather", {"city": "7", "days": 7}), ("weather", {"city": "Oslo", "days": 77})
DIALECTS = [
    (Xml(), "{# <call> [THINK] #}", "[THINK]Hm[/THINK]\n\n", ""),
    (Channels(), "{# <|channel|> #}", "<|channel|>analysis<|message|>Hm", "<|channel|>final<|message|>"),
]


class Model:
    def __init__(self, folder, format_, template, thought, before_text):
        plain = load_tokenizer(folder)
        pipeline = Pipeline.from_str(plain.pipeline.to_str())
        pipeline.add_special_tokens(SPECIAL)
        self.tokenizer = Tokenizer(
            pipeline=pipeline.to_str(),
            longest_token_chars=plain.longest_token_chars,
            split_special_tokens=False,
            named_tokens=plain.named_tokens,
            chat_template=template + "{% for message in messages %}{{ message.content }}{% endfor %}",
        )
        self._vocab_size = pipeline.get_vocab_size()
        self._processor = InputProcessor(config_for(folder, vocab_size=self._vocab_size), self.tokenizer)
        self.write, self.thought, self.before_text = format_.write_calls, thought, before_text

    def prepare(self, **fields):
        return chat.prepare({"messages": HELLO} | fields, self._processor, 4096)

    def says(self, text, **fields):
        formatter = self.prepare(**fields)
        choice, tokens = Choice(formatter.job, 0, self.tokenizer), self._tokens(text)
        choice.take(Output("", len(formatter.job.prompts[0].tokens), tokens, finish_reason="stop"))
        return orjson.loads(formatter.body([choice.drain()], Usage(0, 0, 0)))["choices"][0]

    def may_say(self, text, **fields):
        grammar = self.prepare(**fields).job.grammar.source
        matcher = llguidance.LLMatcher(self.tokenizer.for_grammars(self._vocab_size), grammar, log_level=0)
        return matcher.consume_tokens(self._tokens(text)) and matcher.is_accepting()

    def _tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module", params=DIALECTS, ids=lambda dialect: dialect[0].name)
def model(request, folders):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "FORMATS", [*formats.FORMATS, request.param[0]])
        assert request.param[0].name in formats.parser_names()
        yield Model(folders["smol"], *request.param)


def test_the_prompt_explains_calls_in_the_new_format(model):
    prompt = model.tokenizer.pipeline.decode(model.prepare(tools=TOOLS).job.prompts[0].tokens)
    assert model.write([("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})]) in prompt


def test_reasoning_text_and_calls_are_told_apart(model):
    choice = model.says(f"{model.thought}{model.before_text}Looking.{model.write([CALL, ('time', {})])}", tools=TOOLS)
    message = choice["message"]
    assert (message["reasoning"], message["content"], calls_in(message)) == ("Hm", "Looking.", [CALL, ("time", {})])
    assert choice["finish_reason"] == "tool_calls"
    assert model.says(f"{model.before_text}Hi")["message"]["content"] == "Hi"


def test_its_grammar_forces_a_call_with_the_tools_arguments(model):
    texts = [model.write([CALL]), model.write([WRONG_CALL]), f"{model.before_text}Hi"]
    allowed = [model.may_say(model.thought + text, tools=TOOLS, tool_choice="required") for text in texts]
    assert allowed == [True, False, False]


def test_a_constraint_holds_the_text_and_leaves_the_rest_to_the_format(model):
    texts = [model.thought + model.before_text + answer for answer in ("yes", "maybe")]
    assert [model.may_say(text, guided_choice=["yes", "no"]) for text in texts] == [True, False]
