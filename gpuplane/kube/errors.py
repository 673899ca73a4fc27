"""What a call to the API server can end in."""


class ApiError(Exception):
    """A refusal with its HTTP status, or a failure to get an answer at all."""

    def __init__(self, code: int, reason: str, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.message = message
        self.retry_after = retry_after


class NotFound(ApiError):
    pass


class AlreadyExists(ApiError):
    pass


class Conflict(ApiError):
    """The object changed after the resource version that the write was based on."""


class Gone(ApiError):
    """The server no longer has the history that a watch or a list asked for."""


class Invalid(ApiError):
    """The object was refused as it stands. Sending it again cannot help."""


class Unreachable(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(0, "Unreachable", message)


_BY_CODE = {404: NotFound, 409: Conflict, 410: Gone, 422: Invalid}


def api_error(code: int, reason: str, message: str, *, retry_after: float | None = None) -> ApiError:
    kind = AlreadyExists if reason == "AlreadyExists" else _BY_CODE.get(code, ApiError)
    return kind(code, reason, message, retry_after=retry_after)
