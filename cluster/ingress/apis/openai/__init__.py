"""OpenAI's completions and chat, as translations to a `Job` and from its `Delta`s."""
