"""The dashboard's page, put together from its files."""

import base64
import hashlib
import re
from importlib import resources
from typing import NamedTuple

_REFERENCES = {"style": r'<link rel="stylesheet" href="(.+?)">', "script": r'<script src="(.+?)"></script>'}


class Page(NamedTuple):
    html: bytes
    content_policy: str  # lets the page's own scripts and style run, and nothing else


def load_page() -> Page:
    """Its style and scripts go inline, so that the policy can name each by its hash."""
    html = _read("dashboard.html")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "form-action 'none'"]
    for tag, pattern in _REFERENCES.items():
        texts = {reference[0]: _read(reference[1]) for reference in re.finditer(pattern, html)}
        for reference, text in texts.items():
            html = html.replace(reference, f"<{tag}>{text}</{tag}>")
        rules.append(" ".join([f"{tag}-src", *map(_hash, texts.values())]))
    return Page(html.encode(), "; ".join(rules))


def _read(path: str) -> str:
    return resources.files(__package__).joinpath(path).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
