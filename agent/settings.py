"""The agent's checked flags, on their way from `gpuplane agent` to the interpreter that runs it."""

import json
from pathlib import Path
from typing import Self

import msgspec

from agent.engines.injection import Injection
from agent.hardware.backends import Site
from gpuplane.process.options import Address, LogFormat, LogLevel


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    site: Site
    hardware: str
    kubelet_dir: Path
    injection: Injection
    cdi_dir: Path
    hami_library: Path | None
    hami_dir: Path
    application_xids: tuple[int, ...]
    kubeconfig: Path | None
    metrics_address: Address | None
    log_level: LogLevel
    log_format: LogFormat

    def encode(self) -> str:
        # Not msgspec's JSON, which refuses a path that is not UTF-8.
        return json.dumps(msgspec.to_builtins(self, enc_hook=str))

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.convert(json.loads(text), cls, dec_hook=lambda _, path: Path(path))
