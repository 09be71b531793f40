"""Serving a run in optuna-dashboard or TensorBoard, to this machine only."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from lrsearch.analysis.winners import require_a_round
from lrsearch.core.errors import InputError, import_extra
from lrsearch.store import files, layout
from lrsearch.store.reader import StoredRun

_LOOPBACK = "127.0.0.1"


class DashboardServer(ThreadingMixIn, WSGIServer):
    """Binds a loopback port when it is created. Call `serve_forever` to answer requests."""

    daemon_threads = True
    allow_reuse_address = os.name != "nt"  # on Windows it would share a port that is in use

    def __init__(self, app: WSGIApplication, port: int) -> None:
        try:
            super().__init__((_LOOPBACK, port), _QuietHandler)
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from error
        self._app = app
        self.set_app(self._answer)

    def _answer(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Refuse other host names, by which a web page could reach the run (DNS rebinding)."""
        if environ.get("HTTP_HOST", "").partition(":")[0] in (_LOOPBACK, "localhost"):
            return self._app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"This server answers only at 127.0.0.1 and localhost.\n"]

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own also looks the address up in the DNS
        self.server_name, self.server_port = _LOOPBACK, self.server_address[1]
        self.setup_environ()

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.server_port}/"


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing: both dashboards poll, and the log would scroll the address away."""


def optuna_dashboard(folder: Path, runs: Sequence[StoredRun]) -> WSGIApplication:
    """One study per run or fold. They live in memory, so edits in the page never reach the run."""
    from optuna.storages import InMemoryStorage

    from lrsearch.store.optuna_trials import as_study

    require_a_round(runs[0])
    dashboard, storage = import_extra("optuna_dashboard", "dashboard"), InMemoryStorage()
    for run in runs:
        name = None if run.folder == folder else f"{run.info.name} {run.folder.name}"
        as_study(run, storage, name)
    return dashboard.wsgi(storage)


def tensorboard(folder: Path, runs: Sequence[StoredRun]) -> WSGIApplication:
    logs = [files.inside(run.folder, layout.TENSORBOARD) for run in runs]
    if not any(log.is_dir() for log in logs):
        raise InputError(
            f"{folder} has no TensorBoard events. To get them, run the study with "
            '"tensorboard: true" in its file, or with --set tensorboard=true.'
        )
    events = logs[0] if runs[0].folder == folder else folder  # with folds, show them all
    for path in events.rglob("*"):  # TensorBoard would follow a link out of the folder
        files.inside(folder, *path.relative_to(folder).parts)

    import_extra("tensorboard", "tensorboard")
    from tensorboard import assets, default, program
    from tensorboard.backend import application
    from tensorboard.backend.event_processing.data_ingester import LocalDataIngester

    # Leave out the projector plugin: it opens any path that its configuration file names.
    plugins = [plugin for plugin in default.get_plugins() if "projector" not in repr(plugin)]
    board = program.TensorBoard(plugins, assets.get_default_assets_zip_provider())
    board.configure(logdir=str(events))
    # Read the events in this process. TensorBoard's default reader would start a second server.
    ingester = LocalDataIngester(board.flags)
    ingester.start()
    return application.TensorBoardWSGIApp(
        board.flags,
        board.plugin_loaders,
        ingester.data_provider,
        board.assets_zip_provider,
        ingester.deprecated_multiplexer,
    )
