"""A job's deltas as gRPC replies."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from lockstep.cluster.ingress.job import Delta, Job, Score, Usage
from lockstep.cluster.text.tokenizer import Tokenizer
from lockstep.v1 import inference_pb2 as pb

R = TypeVar("R", bound=pb.GenerateReply | pb.ChatReply)


@dataclass(frozen=True)
class Replies(Generic[R]):
    kind: type[R]
    job: Job
    model: str
    tokenizer: Tokenizer
    return_token_ids: bool

    def shows(self, delta: Delta) -> bool:
        """A token may add nothing yet, while a character, a stop string or a call is incomplete."""
        gains = (delta.text, delta.reasoning, delta.calls, delta.scores, delta.finish_reason)
        return self.return_token_ids or any(gains)

    def reply(self, deltas: list[Delta], usage: Usage | None) -> R:
        return self.kind(
            id=self.job.id,
            model=self.model,
            text="".join(delta.text for delta in deltas if delta.index == 0),
            choices=map(self._choice, deltas),
            usage=usage and _usage(usage),
        )

    def _choice(self, delta: Delta) -> pb.Choice:
        choice = pb.Choice(
            index=delta.index,
            text=delta.text,
            finish_reason=delta.finish_reason,
            logprobs=map(self._scored, delta.scores or ()),
            reasoning_content=delta.reasoning,
        )
        for call in delta.calls:
            function = pb.FunctionCall(name=call.name, arguments=call.arguments)
            choice.tool_calls.add(index=call.index, id=call.id, function=function)
        if isinstance(delta.stop_reason, str):
            choice.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            choice.stop_token_id = delta.stop_reason
        if self.return_token_ids:
            choice.token_ids.extend(delta.tokens)
            if delta.is_first:
                choice.prompt_token_ids.extend(self.job.prompts[delta.index // self.job.options.n].tokens)
        return choice

    def _scored(self, score: Score) -> pb.ScoredToken:
        scored = pb.ScoredToken(id=score.token, token=self._bytes(score.token), text_offset=score.offset)
        if (logprobs := score.logprobs) is not None:
            scored.logprob = logprobs.logprob
            for token, logprob in zip(logprobs.top_ids, logprobs.top_logprobs, strict=True):
                scored.top_logprobs.add(id=token, token=self._bytes(token), logprob=logprob)
        return scored

    def _bytes(self, token: int) -> bytes:
        return self.tokenizer.spell(token)[1]


def _usage(usage: Usage) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
        reasoning_tokens=usage.reasoning_tokens,
    )
