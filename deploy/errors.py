"""Failures that the command reports in one line, with no traceback."""


class SettingsError(Exception):
    """The settings are wrong, and the message says how."""


class ServeError(Exception):
    """The server could not start, or has stopped."""
