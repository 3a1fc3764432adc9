"""From a request's bytes to a `Job`: limits, defaults, chat templates and tokens."""
