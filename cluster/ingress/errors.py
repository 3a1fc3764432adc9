"""Why a request was not answered, in terms that any protocol can translate."""

from typing import Self

from lockstep.cluster.protocol.request import ErrorKind, RequestError

_STATUS_OF_KIND: dict[ErrorKind, int] = {
    "failed": 500,
    "bad_grammar": 400,
    "too_long": 400,
    "overloaded": 429,
    "unavailable": 503,
}


class ApiError(Exception):
    """An error for the client to read. `param` names the field at fault, and `status` is HTTP's."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def from_engine(cls, error: RequestError) -> Self:
        code = "context_length_exceeded" if error.kind == "too_long" else error.kind
        return cls(error.message, status=_STATUS_OF_KIND[error.kind], code=code)

    @classmethod
    def internal(cls) -> Self:
        """Stand in for a bug of ours, whose details are for the log alone."""
        return cls("The server failed unexpectedly. Its log has the details.", status=500, code="failed")
