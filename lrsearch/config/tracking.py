"""Where a run reports to, beside its folder."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from lrsearch.config.named import Text
from lrsearch.config.secrets import VARIABLE
from lrsearch.config.settings import Settings, as_list

Event = Literal["round", "skip", "early_stop", "end", "failure"]


def _from_the_environment(value: Any) -> Any:
    """Each service keeps its token in another part of the URL, so all parts must be variables."""
    is_template = isinstance(value, str) and VARIABLE.search(value)
    if not is_template or not re.fullmatch(r"(\w+://)?\W*", VARIABLE.sub("", value)):
        raise ValueError(
            "a notification URL is a secret: put it in an environment variable and name that, "
            "as in ${NOTIFY_URL} or tgram://${BOT_TOKEN}/${CHAT_ID}"
        )
    return value


def _true_as_defaults(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


SecretUrl = Annotated[str, BeforeValidator(_from_the_environment)]


class WandbSettings(Settings):
    """A bare name is the project."""

    project: str = "lrsearch"
    entity: str | None = None
    tags: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    offline: bool = False
    """Write to the run folder alone, for `wandb sync` to send later."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"project": value} if isinstance(value, str) else value


class NotifySettings(Settings):
    """A bare URL, or a list of them, gets every event."""

    urls: Annotated[tuple[SecretUrl, ...], Field(min_length=1), BeforeValidator(as_list)]
    """Apprise URLs, each read from the environment: ${NOTIFY_URL}."""
    events: Annotated[tuple[Event, ...], BeforeValidator(as_list)] = get_args(Event)

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"urls": value} if isinstance(value, str | list | tuple) else value


class TrackingSettings(Settings):
    tensorboard: bool = False
    """Write event files to the run folder's tensorboard/."""
    wandb: Annotated[WandbSettings | None, BeforeValidator(_true_as_defaults)] = None
    """Report to Weights & Biases: true, a project's name, or a mapping."""
    notify: NotifySettings | None = None
    """Send notifications through Apprise."""
    mirror: Text | None = None
    """A path or fsspec URL that holds a copy of the run folder, from which a run can resume."""
    storage: Text | None = None
    """An Optuna storage URL to mirror the branches to. ${NAME} reads the environment."""
