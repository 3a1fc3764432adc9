"""`/v1/responses`."""

from cluster.ingress.sending import error_response

__all__ = ["error_response"]
