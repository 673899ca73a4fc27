"""Why a request is turned down. Each class stands for one of CSI's status codes."""


class Refusal(Exception):
    """Its text reaches the user, as an Event on the claim, the snapshot or the Pod."""


class Invalid(Refusal):
    """INVALID_ARGUMENT."""


class NotFound(Refusal):
    """NOT_FOUND."""


class AlreadyExists(Refusal):
    """ALREADY_EXISTS: the same name or place was asked for before, with other arguments."""


class WrongState(Refusal):
    """FAILED_PRECONDITION."""


class Pending(Refusal):
    """ABORTED: something else is under way, and a retry may succeed."""


class Stale(Pending):
    """The catalog has changed since the caller looked, so it has to look again."""


class Exhausted(Refusal):
    """RESOURCE_EXHAUSTED."""


class OutOfRange(Refusal):
    """OUT_OF_RANGE."""


class Unavailable(Refusal):
    """UNAVAILABLE."""
