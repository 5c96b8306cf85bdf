"""The README.md of an artifact, which the Hub shows as its model card."""

from pathlib import Path

import jinja2

from hf_halluguard.artifacts.config import ArtifactConfig
from hf_halluguard.artifacts.hub import is_repo_id

_TEMPLATE = Path(__file__).with_name("card.md.jinja")


def render_card(config: ArtifactConfig) -> str:
    text = _TEMPLATE.read_text(encoding="utf-8")
    template = jinja2.Template(text, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    return template.render(config=config, model=config.base_model, on_hub=is_repo_id(config.base_model.name))
