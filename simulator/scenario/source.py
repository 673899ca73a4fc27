"""Reading a user's file, and saying where in it something is wrong."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from gpuplane.text import decode_text


class ScenarioError(Exception):
    """Bad input. The message has the file, the place and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """Names of files, keys and objects may hold what a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def read_text(path: Path, *, max_bytes: int) -> str:
    """UTF-8, or UTF-16 with its byte order mark; any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise ScenarioError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > max_bytes:
        raise ScenarioError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    try:
        text = decode_text(data, path)
    except ValueError as error:
        raise ScenarioError(str(error)) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice most like `word`, whatever its case; "" if there are none."""
    by_folded = {choice.casefold(): choice for choice in choices}
    word = word[:100].casefold()
    # A word that was cut short, such as H100, is nearer to its whole than to H200.
    begun = [choice for choice in by_folded if choice.startswith(word)]
    return next((by_folded[m] for m in get_close_matches(word, begun or by_folded, n=1, cutoff=0)), "")


def quoted(text: str) -> str:
    """A user's text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
