"""Other people's viewers, serving a run to this machine alone."""

import os
from collections.abc import Iterable
from pathlib import Path
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from lrsearch.analysis.winners import require_a_round
from lrsearch.api.result import Result
from lrsearch.core.errors import InputError, import_extra
from lrsearch.store import files, layout

_LOOPBACK = "127.0.0.1"


class Server(ThreadingMixIn, WSGIServer):
    """Listens on loopback from the moment it is made; `serve_forever` answers."""

    daemon_threads = True
    allow_reuse_address = os.name != "nt"  # on Windows it would share a port that is in use

    def __init__(self, app: WSGIApplication, port: int) -> None:
        try:
            super().__init__((_LOOPBACK, port), _Quiet)
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from error
        self.set_app(_for_loopback_only(app))

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own also looks the address up in the DNS
        self.server_name, self.server_port = _LOOPBACK, self.server_address[1]
        self.setup_environ()

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.server_port}/"


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *arguments: Any) -> None:
        """Both viewers poll, and a line for each request would bury the address."""


def optuna_dashboard(result: Result) -> WSGIApplication:
    """A study for the run, or for each fold, in memory: edits in the page never reach the run."""
    from optuna.storages import InMemoryStorage

    from lrsearch.store.trials import as_study

    require_a_round(result._stored)
    dashboard, storage = import_extra("optuna_dashboard", "dashboard"), InMemoryStorage()
    for run in result._runs:
        as_study(run, storage, f"{run.info.name} {run.folder.name}" if result.folds else None)
    return dashboard.wsgi(storage)


def tensorboard(result: Result) -> WSGIApplication:
    folders = [files.inside(run.folder, layout.TENSORBOARD) for run in result._runs]
    if not any(folder.is_dir() for folder in folders):
        raise InputError(
            f"{result.folder} has no TensorBoard events. To get them, run the study with "
            '"tensorboard: true" in its file, or with --set tensorboard=true.'
        )
    events = result.folder if result.folds else folders[0]
    for path in events.rglob("*"):  # TensorBoard would follow a link out of the folder
        files.inside(result.folder, *path.relative_to(result.folder).parts)
    return _tensorboard_app(events)


def _tensorboard_app(events: Path) -> WSGIApplication:
    import_extra("tensorboard", "tensorboard")
    from tensorboard import assets, default, program
    from tensorboard.backend import application
    from tensorboard.backend.event_processing.data_ingester import LocalDataIngester

    # The projector opens whatever paths its configuration file names.
    plugins = [plugin for plugin in default.get_plugins() if "projector" not in repr(plugin)]
    board = program.TensorBoard(plugins, assets.get_default_assets_zip_provider())
    board.configure(logdir=str(events))
    # This reader lives in our process. The default one would be a second server.
    ingester = LocalDataIngester(board.flags)
    ingester.start()
    return application.TensorBoardWSGIApp(
        board.flags,
        board.plugin_loaders,
        ingester.data_provider,
        board.assets_zip_provider,
        ingester.deprecated_multiplexer,
    )


def _for_loopback_only(app: WSGIApplication) -> WSGIApplication:
    """Refuse other host names, by which a web page could reach the run (DNS rebinding)."""

    def guarded(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ.get("HTTP_HOST", "").partition(":")[0] in (_LOOPBACK, "localhost"):
            return app(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"This server answers only at 127.0.0.1 and localhost.\n"]

    return guarded
