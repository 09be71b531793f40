"""Filling templates, such that nothing from a run folder becomes markup or code."""

import base64
import functools
import hashlib
from importlib import resources
from typing import Any

import jinja2

from lrsearch.core.version import __version__
from lrsearch.core.words import brief, printable


def fragment(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def page(template: str, **context: Any) -> str:
    """A whole document. Its policy lets only our own scripts run, and allows no request."""
    from plotly.offline import get_plotlyjs

    own = (resources.files(__package__) / "templates" / "figures.js").read_text(encoding="utf-8")
    scripts = [get_plotlyjs(), own]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'unsafe-inline'; "
        "img-src data: blob:; script-src " + " ".join(f"'sha256-{each}'" for each in digests)
    )
    return fragment(template, scripts=scripts, policy=policy, version=__version__, **context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"brief": brief, "printable": printable}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
