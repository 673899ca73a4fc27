"""Flags that several processes take. Each is also a variable: `--log-level` is `GPUPLANE_LOG_LEVEL`."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuplane.api.names import MAX_OBJECT_NAME
from gpuplane.api.selectors import DNS_LABEL, LABEL_KEY


def option(flag: str, help: str, **more: Any) -> Any:
    """A flag with its variable."""
    variable = "GPUPLANE_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable, help=help, **more)


@dataclass(frozen=True)
class Address:
    # None is every address.
    host: str | None
    port: int

    def __str__(self) -> str:
        host = self.host or ""
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):(\d{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise typer.BadParameter(f"{text!r} is not HOST:PORT, as in 127.0.0.1:8080, [::1]:8080 or :8080")
    return Address(match[1] or match[2] or None, int(match[3]))


def parse_namespace(text: str) -> str:
    if len(text) > 63 or not re.fullmatch(DNS_LABEL, text):
        raise typer.BadParameter(f"{text!r} is not a namespace: use up to 63 of a-z, 0-9 and '-'")
    return text


def parse_node_name(text: str) -> str:
    if len(text) > MAX_OBJECT_NAME or not all(re.fullmatch(DNS_LABEL, part) for part in text.split(".")):
        raise typer.BadParameter(f"{text!r} is not a Node's name: use a-z, 0-9, '-' and '.'")
    return text


def _parse_taint_key(text: str) -> str:
    if len(text) > 253 or not re.fullmatch(LABEL_KEY, text):
        raise typer.BadParameter(f"{text!r} is not a taint key, such as nvidia.com/gpu")
    return text


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    JSON = "json"
    TEXT = "text"


KubeconfigOption = Annotated[
    Path | None, option("--kubeconfig", "Credentials. Default: the Pod's service account.", metavar="FILE")
]
MetricsAddressOption = Annotated[
    Address | None,
    option(
        "--metrics-address",
        "Serve /metrics, /healthz and /readyz here. Default: nowhere.",
        metavar="HOST:PORT",
        parser=parse_address,
    ),
]
LogLevelOption = Annotated[LogLevel, option("--log-level", "The least that is logged.", case_sensitive=False)]
LogFormatOption = Annotated[
    LogFormat, option("--log-format", "One JSON object a line, or plain text.", case_sensitive=False)
]
NamespaceOption = Annotated[
    str, option("--namespace", "The namespace that gpuplane is in.", metavar="NAME", parser=parse_namespace)
]
TaintKeyOption = Annotated[
    str,
    option("--taint-key", "The taint of nodes that host a pool.", metavar="KEY", parser=_parse_taint_key),
]
