"""Notifications, through Apprise."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from lrsearch.config.secrets import expand, scrub
from lrsearch.config.tracking import Event, NotifySettings
from lrsearch.core.errors import InputError, import_extra
from lrsearch.core.trackers import Alive, RunState
from lrsearch.core.words import duration
from lrsearch.tracking import wording

_MOST_LINES = 10
_EARLY_STOPS = {
    "patience": "the score has stopped improving",
    "callback": "a callback asked for it",
}


def service_at(template: str) -> Any:
    """Apprise's client for a URL. Making it sends nothing."""
    apprise = import_extra("apprise", "notify")
    service = apprise.Apprise()
    with patch.object(apprise.logger, "disabled", True):  # it would log the URL that it refuses
        is_known = service.add(expand(template))
    if not is_known:
        raise InputError(f"{template} is not a URL that Apprise understands")
    return service


class Notifier:
    """What has piled up goes out as one message, so short rounds flood nobody."""

    def __init__(self, settings: NotifySettings) -> None:
        self._settings = settings
        self._services: dict[str, Any] = {}
        self._sent = dict.fromkeys(settings.urls, 0)

    def __call__(self, state: RunState, alive: Alive) -> None:
        lines = [line for event, line in _events(state) if event in self._settings.events]
        has_failed = state.summary is not None and state.summary["status"] == "failed"
        refused = []
        for url, sent in self._sent.items():
            if not (new := lines[sent:]):
                continue
            if (left_out := len(new) - _MOST_LINES) > 0:
                new = [f"({left_out} earlier lines are left out)", *new[left_out:]]
            if url not in self._services:
                self._services[url] = service_at(url)
            # Declared as text, users' names are escaped for services that speak HTML or Markdown.
            if self._services[url].notify(
                title=f"lrsearch: {state.title}",
                body=scrub("\n".join(new), self._settings.urls),
                body_format="text",
                notify_type="failure" if has_failed else "info",
            ):
                self._sent[url] = len(lines)
            else:
                refused.append(url)
        if refused:
            raise RuntimeError(f"{', '.join(refused)} did not take the message")


def _events(state: RunState) -> Iterator[tuple[Event, str]]:
    """The events of this process. Rounds from before a resume have been sent already."""
    info = state.opening.info
    for round in state.rounds[len(state.opening.rounds) :]:
        yield "round", wording.round_line(round, info)
        if skipped := [o.branch for o in round.outcomes if o.state == "skipped"]:
            rates = ", ".join(f"{branch.lr:.3g}" for branch in skipped)
            yield "skip", f"Round {round.index} skipped lr {rates}."
        if round.stop:
            why = _EARLY_STOPS[round.stop]
            yield "early_stop", f"Stopping early after round {round.index}: {why}."
    if (summary := state.summary) is not None:
        line = f"{summary['status']}: {summary['reason'][:500]}"
        if summary["best_value"] is not None:
            line += (
                f"; best {summary['monitor']} {summary['best_value']:.4g} in epoch "
                f"{summary['best_epoch']}; {duration(summary['seconds'])}"
            )
        yield "failure" if summary["status"] == "failed" else "end", line
