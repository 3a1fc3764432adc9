"""Anthropic's Messages API, as a translation to a `Job` and from its `Delta`s."""
