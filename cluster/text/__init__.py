"""Text to tokens and back, with no knowledge of any API."""
