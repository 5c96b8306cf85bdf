"""Self-contained HTML pages."""

import base64
import io
from collections.abc import Callable
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True)


def render(template: str, **content: Any) -> str:
    return _TEMPLATES.get_template(template).render(content)


def data_url(save: Callable[..., None], kind: str) -> str:
    """`save` is a figure's `savefig` or an image's `save`."""
    buffer = io.BytesIO()
    save(buffer, format=kind)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
