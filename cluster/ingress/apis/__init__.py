"""The OpenAI, Responses and Anthropic APIs, each as a translation to a `Job` and from its `Delta`s."""
