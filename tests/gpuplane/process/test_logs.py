import asyncio
import json
import logging
from contextlib import closing
from pathlib import Path

from gpuplane.process.logs import JsonFormatter, log_loop_error


def entry(message, **fields):
    line = JsonFormatter().format(logging.makeLogRecord({"msg": message, "levelname": "INFO", **fields}))
    assert "\n" not in line
    return json.loads(line.encode())


def test_a_record_is_one_line_with_its_extra_fields():
    written = entry('two\n"lines"', name="a.b", created=0, device="d", folder=Path("/f"))
    assert written == {
        "time": "1970-01-01T00:00:00.000+00:00",
        "level": "info",
        "logger": "a.b",
        "message": 'two\n"lines"',
        "device": "d",
        "folder": "/f",
    }


def test_text_that_is_not_unicode_loses_no_record():
    odd = b"caf\xe9".decode(errors="surrogateescape")
    written = entry(odd, path=odd, exc_info=(ValueError, ValueError(odd), None))
    assert written["message"] == written["path"] == "caf\\udce9"
    assert written["traceback"] == "ValueError: caf\\udce9"


def test_of_the_loops_errors_only_a_write_to_a_closed_connection_is_passed_over(caplog):
    closed = RuntimeError("unable to perform operation on <TCPTransport>; the handler is closed")
    with closing(asyncio.new_event_loop()) as loop:
        for error in (closed, RuntimeError("a bug")):
            log_loop_error(loop, {"message": "Fatal error", "exception": error, "transport": object()})
    assert [str(record.exc_info[1]) for record in caplog.records] == ["a bug"]
