"""OpenAI's Responses API without its stored state, as a translation to a `Job` and from its `Delta`s."""
