"""How an object is stored: as JSON with its version first and its status last.

Most writes change only one of the parts, and the others are then copied without being parsed.
"""

import msgspec

from fakes.apiserver.resources import Json

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Json).decode

_OPENING = len(b'{"metadata":{')
_STATUS = b',"status":'


class Parts(msgspec.Struct, frozen=True, gc=False):
    # From the metadata's first key to the last value before the status.
    body: bytes
    # Empty if it has none.
    status: bytes

    @classmethod
    def of(cls, obj: Json) -> "Parts":
        body = {"metadata": None, **obj}
        body["metadata"] = metadata = obj["metadata"].copy()
        metadata.pop("resourceVersion", None)
        status = body.pop("status", None)
        return cls(encode(body)[_OPENING:-1], b"" if status is None else encode(status))

    def at(self, version: int) -> bytes:
        """The whole object."""
        return b'{"metadata":{"resourceVersion":"%d",%b%b%b}' % (
            version,
            self.body,
            _STATUS if self.status else b"",
            self.status,
        )


class Record(msgspec.Struct, frozen=True, gc=False):
    """Kept as JSON: a fraction of a dict's memory, and nobody can change it in place."""

    key: str
    version: int
    raw: bytes
    # Its labels and selectable fields.
    attributes: dict[str, str]
    status_length: int

    def parts(self) -> Parts:
        raw, length = self.raw, self.status_length
        start = raw.index(b",") + 1
        if not length:
            return Parts(raw[start:-1], b"")
        return Parts(raw[start : -1 - length - len(_STATUS)], raw[-1 - length : -1])

    def with_raw_status(self) -> Json:
        """For a write that cannot change the status."""
        parts = self.parts()
        obj = decode(Parts(parts.body, b"").at(self.version))
        if parts.status:
            obj["status"] = msgspec.Raw(parts.status)
        return obj
