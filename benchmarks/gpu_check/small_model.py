"""A small random checkpoint that transformers saved, and transformers' judgement of what is generated from it."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks.gpu_check.report import Figures, Setting
from lockstep.cluster.controller.local import Generation
from lockstep.cluster.protocol.request import Request
from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.protocol.sampling import SamplingParams

_CONFIG: dict[str, Any] = {
    "vocab_size": 1000,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 192**-0.5,  # Logits and attention scores then spread by about 1, so mistakes show.
}


class SmallModel:
    def __init__(self, setting: Setting, model_type: str = "llama", **config: Any) -> None:
        self._setting, self._model_type, self._folder = setting, model_type, setting.folder / model_type
        self._config = _CONFIG | {"num_hidden_layers": 2 if setting.device == "cuda" else 1} | config

    @cached_property
    def _oracle(self) -> Any:
        import transformers

        torch.manual_seed(0)
        models: Any = transformers.AutoModelForCausalLM
        model = models.from_config(transformers.AutoConfig.for_model(self._model_type, **self._config))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # transformers starts them at 0.
                torch.nn.init.normal_(parameter)
        model.to(torch.bfloat16).save_pretrained(self._folder)
        # Loaded anew, as the cast has rounded RoPE's frequencies too.
        return models.from_pretrained(self._folder, dtype=torch.float32)

    def worker(self, **options: Any) -> WorkerConfig:
        """The budget of a step is small, so that prompts are cut into chunks and mixed with decodes."""
        defaults = {
            "max_model_len": self._oracle.config.max_position_embeddings,
            "dtype": "float16",
            "max_num_seqs": 8,
            "max_num_batched_tokens": 16 if self._setting.device == "cpu" else 96,
            "kv_cache_memory_bytes": 2**24,
            "runner_cls": "benchmarks.gpu_check.start_up:UncheckedRunner",
        }
        source = ModelSource(str(self._folder))
        return WorkerConfig(source, device=self._setting.device, backend="cuda", **defaults | options)

    def with_tokenizer(self) -> Path:
        """Return the checkpoint's folder, with a tokenizer in which each token is its number."""
        vocabulary = {str(token): token for token in range(self._oracle.config.vocab_size)}
        Tokenizer(WordLevel(vocabulary, unk_token="0")).save(str(self._folder / "tokenizer.json"))
        return self._folder

    def requests(self, label: str) -> list[Request]:
        """Greedy, and of uneven lengths, so that the batch shrinks through sizes that need padding."""
        lengths = [(18, 2), (3, 5), (1, 4)]
        if self._setting.device == "cuda":
            lengths = [(300, 40), (3, 64), (1, 48), (97, 20), (16, 56), (120, 33)]
        random, sampling = torch.Generator().manual_seed(0), SamplingParams(temperature=0, logprobs=0)
        prompts = [torch.randint(_CONFIG["vocab_size"], (size,), generator=random) for size, _ in lengths]
        return [
            Request(f"{label}-{index}", prompt.tolist(), size, count, sampling, [])
            for index, (prompt, (size, count)) in enumerate(zip(prompts, lengths, strict=True))
        ]

    def judge(self, requests: list[Request], generations: list[Generation], tolerance: float) -> Figures:
        """Raise unless each token is transformers' choice, and has its logprob, within `tolerance`.

        Transformers is given the engine's own tokens, as one near tie would part two free runs for good.
        """
        worst = 0.0
        for request, generation in zip(requests, generations, strict=True):
            assert len(generation.tokens) == request.max_tokens, f"{request.id} ended early: {generation.error}"
            expected = self.judge_tokens(request.tokens, generation.tokens, tolerance)
            found = torch.tensor([entry.logprob for entry in generation.logprobs])
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
            worst = max(worst, float((found - expected).abs().max()))
        return {"largest_logprob_difference": worst, "allowed": tolerance}

    def judge_tokens(self, prompt: list[int], tokens: list[int], tolerance: float) -> torch.Tensor:
        """Raise unless each token is transformers' greedy choice, or nearly ties with it. Returns their logprobs."""
        with torch.no_grad():
            logprobs = self._oracle(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
        expected: torch.Tensor = logprobs[range(len(logprobs)), tokens]
        torch.testing.assert_close(expected, logprobs.max(1).values, atol=2 * tolerance, rtol=0)
        return expected
