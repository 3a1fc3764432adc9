"""One sequence of a job: the engine's outputs in, deltas out."""

from dataclasses import replace

from cluster.engine.request import FinishReason, Output, Request
from cluster.ingress.job import Delta, Job, Score
from cluster.ingress.text.detokenizer import Detokenizer
from cluster.ingress.text.stop_strings import StopStrings
from cluster.ingress.text.tokenizer import Tokenizer


class Choice:
    """It works token by token, so nothing that it yields depends on how tokens were batched."""

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer) -> None:
        options = job.options
        self._job = job
        self._index = index
        self._prompt = prompt = job.prompts[index // options.n]
        self._detokenizer = Detokenizer(
            tokenizer, follows_text=prompt.has_text, skip_special_tokens=options.skip_special_tokens
        )
        self._stops = (
            StopStrings(options.stop, include_stop=options.include_stop_str_in_output) if options.stop else None
        )
        self._is_scored = prompt.sampling.logprobs is not None
        self._is_first = True
        self._stop_reason: str | int | None = None

        # What the next delta will carry.
        self._pieces = [prompt.echo.text] if prompt.echo else []
        self._tokens: list[int] = []
        self._scores = [Score(prompt.tokens[0], 0, None)] if prompt.echo and self._is_scored else []

        self._offset = len(prompt.echo.text) if prompt.echo else 0
        self._scores_prompt = bool(self._scores) and len(prompt.tokens) > 1
        self.finish_reason: FinishReason | None = None if prompt.max_tokens or self._scores_prompt else "length"
        """Set from the start if there is nothing to generate or score."""
        self.completion_tokens = 0
        self.cached_tokens = 0

    def request(self) -> Request:
        job, prompt = self._job, self._prompt
        return Request(
            id=f"{job.id}-{self._index}",
            tokens=prompt.tokens,
            prompt_len=len(prompt.tokens),
            max_tokens=prompt.max_tokens,
            sampling=replace(prompt.sampling, choice=self._index % job.options.n),
            stop_token_ids=job.sorted_stop_token_ids,
            cache_salt=job.options.cache_salt,
            score_from=1 if self._scores_prompt else None,
            priority=job.options.priority,
        )

    def take(self, output: Output) -> None:
        """Add an output's tokens, up to the first that ends the choice."""
        self.cached_tokens = max(self.cached_tokens, output.cached_tokens)
        prompt, logprobs = self._prompt, output.logprobs
        for nth, token in enumerate(output.tokens):
            position = output.position + nth
            if position < len(prompt.tokens):
                assert prompt.echo and logprobs, "prompt tokens are reported only when they are scored"
                self._scores.append(Score(token, prompt.echo.offsets[position], logprobs[nth]))
                continue
            if logprobs:
                self._scores.append(Score(token, self._offset, logprobs[nth]))
            self._add_token(token)
            if self.finish_reason:
                return
        if output.finish_reason:
            self._finish(output.finish_reason)

    def drain(self) -> Delta:
        """Return all that was gained since the last call."""
        text, scores = "".join(self._pieces), self._scores if self._is_scored else None
        delta = Delta(self._index, self._is_first, text, self._tokens, scores, self.finish_reason, self._stop_reason)
        self._is_first, self._pieces, self._tokens, self._scores = False, [], [], []
        return delta

    def _add_token(self, token: int) -> None:
        self._tokens.append(token)
        self.completion_tokens += 1
        if token not in self._job.stop_token_ids:
            self._add_text(self._detokenizer.push(token))
            return
        options = self._job.options
        if token in options.stop_token_ids:
            self._stop_reason = token
        if options.include_stop_str_in_output:
            self._add_text(self._detokenizer.push(token))
        self._finish("stop")

    def _add_text(self, text: str) -> None:
        self._offset += len(text)
        if self._stops is None:
            self._pieces.append(text)
        elif not self._stops.found:
            self._pieces.append(self._stops.push(text))
            if self._stops.found:
                self.finish_reason, self._stop_reason = "stop", self._stops.found

    def _finish(self, reason: FinishReason) -> None:
        self._add_text(self._detokenizer.flush())
        if self._stops:
            self._pieces.append(self._stops.flush())
        self.finish_reason = self.finish_reason or reason
