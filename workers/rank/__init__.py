"""A rank's process: its two threads, and its side of a step."""
