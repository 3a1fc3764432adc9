"""The HTTP application: its routes, and the middleware that every request passes through."""
