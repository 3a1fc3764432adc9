"""The public API: checks, templates, and text to tokens and back."""
