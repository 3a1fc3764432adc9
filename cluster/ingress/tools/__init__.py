"""How models write tool calls and reasoning, and how both are read back from a reply."""
