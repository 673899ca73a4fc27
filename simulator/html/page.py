"""Puts the report, the script and the styles into one file that can fetch nothing."""

import base64
import hashlib
from html import escape
from importlib.resources import files
from string import Template

import msgspec

from simulator.report import Report

_ASSETS = files("simulator.html") / "assets"
# In order: each may use those before it.
_STYLES = ("theme", "layout", "tables", "charts")
_SCRIPTS = (
    *("dom", "format", "axes", "chart", "table", "periods", "heatmap"),
    *("verdict", "convergence", "pools", "fleet", "api", "faults", "main"),
)


def render(report: Report) -> bytes:
    """`report` needs its history."""
    style = "".join(_read(f"{name}.css") for name in _STYLES)
    script = '"use strict";\n' + "".join(_read(f"{name}.js") for name in _SCRIPTS)
    page = Template(_read("page.html")).substitute(
        verdict="OK" if report.ok else "FAILED",
        run=escape(f"{report.scenario}, seed {report.seed}"),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        # Without a "<", no text can end the element or open a comment in it.
        data=msgspec.json.encode(report).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def _read(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
