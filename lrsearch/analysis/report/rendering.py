"""Filling the HTML templates. Text from a run folder is always escaped."""

import base64
import hashlib
from typing import Any

import jinja2

from lrsearch.core.version import __version__
from lrsearch.core.words import brief, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"brief": brief, "printable": printable}
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def fragment(template: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(context)


def page(template: str, **context: Any) -> str:
    """A whole document. Its content security policy allows only our scripts, and no request."""
    from plotly.offline import get_plotlyjs

    scripts = [get_plotlyjs(), fragment("figures.js")]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; style-src 'unsafe-inline'; "
        "img-src data: blob:; script-src " + " ".join(f"'sha256-{each}'" for each in digests)
    )
    return fragment(template, scripts=scripts, policy=policy, version=__version__, **context)
