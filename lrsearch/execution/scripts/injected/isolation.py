"""What keeps a trial to itself: it sends nothing out, and it tells lrsearch of its files."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .link import SETTINGS, ask
from .patching import wrap

_READING_METHODS = ("GET", "HEAD", "OPTIONS", "CONNECT")
_HUB_UPLOADS = (
    *("create_repo", "create_commit", "create_branch", "create_tag", "delete_file"),
    *("upload_file", "upload_folder", "upload_large_folder"),
)
_SETTINGS_FILES = (".yaml", ".yml", ".toml")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING_EVENTS: dict[str, tuple[Any, ...]] = {
    "os.mkdir": ("change", (0, 2)),
    "os.remove": ("change", (0, 1)),
    "os.rmdir": ("change", (0, 1)),
    "os.symlink": ("change", (1, 2)),
    "os.link": ("change", (0, 2), (1, 3)),
    "os.rename": ("move", (0, 2), (1, 3)),
    "os.chmod": ("write", (0, 2)),
    "os.utime": ("write", (0, 3)),
    "os.truncate": ("write", (0, None)),
    "_winapi.CopyFile2": ("write", (1, None)),
}
"""Audit events: how each changes files, and which arguments hold a path and its folder's handle."""
_NATIVE_WRITERS = (
    "torch.serialization:_open_zipfile_writer_file.__init__",
    "torch.jit._script:RecursiveScriptModule.save",
    "safetensors:serialize_file",
    "torchvision.io.image:write_file",
    "pyarrow.parquet.core:ParquetWriter.__init__",
    "pyarrow.feather:write_feather",
    "soundfile:write",
    "cv2:imwrite",
)
"""Functions that write to the path that they are given, without Python's `open`."""


def install() -> None:
    _mute_trackers()
    if SETTINGS["reads_since"]:
        sys.addaudithook(_report_read)
        wrap("http.client:HTTPConnection.getresponse", _report_download)
    if SETTINGS["announces"]:
        sys.addaudithook(_announce_event)
        wrap("h5py._hl.files:make_fid", _announce_h5)
        for target in _NATIVE_WRITERS:
            wrap(target, _announce_call)


def _mute_trackers() -> None:
    """Variables turn most trackers off, but a script's own arguments would win over them."""
    wrap("wandb:init", lambda init, *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"}))
    wrap("mlflow:set_tracking_uri", _do_nothing)
    for name in _HUB_UPLOADS:
        wrap(f"huggingface_hub.hf_api:HfApi.{name}", _do_nothing)
        wrap(f"huggingface_hub.hf_api:{name}", _do_nothing)
    wrap("http.client:HTTPConnection.putrequest", _drop_http_upload)
    for library in ("httpx", "httpx2"):
        wrap(f"{library}:HTTPTransport.handle_request", _drop_httpx_upload)


def _do_nothing(*args: Any, **kwargs: Any) -> Any:
    from unittest.mock import MagicMock

    return MagicMock()  # the caller may read any attribute of the result


def _is_upload(method: str, host: str, path: str) -> bool:
    is_query = method.upper() in _READING_METHODS or "/paths-info/" in path  # the Hub's listing
    if is_query or host in SETTINGS["allowed"]:
        return False
    ask("dropped", host=host)
    return True


class _Sink:
    """Stands in for a socket, and answers any request with an empty success."""

    def makefile(self, *args: Any) -> io.BytesIO:
        return io.BytesIO(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}")

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def _drop_http_upload(
    put: Callable[..., None], connection: Any, method: str, url: str, *args: Any, **kwargs: Any
) -> None:
    if _is_upload(method, connection._tunnel_host or connection.host, url):
        if connection.sock:
            connection.sock.close()
        connection.sock = _Sink()
    put(connection, method, url, *args, **kwargs)


def _drop_httpx_upload(send: Callable[..., Any], transport: Any, request: Any) -> Any:
    if _is_upload(request.method, request.url.host, request.url.path):
        return sys.modules[type(request).__module__.partition(".")[0]].Response(200, json={})
    return send(transport, request)


def _report_download(get: Callable[..., Any], connection: Any) -> Any:
    response = get(connection)
    if response.length and not isinstance(response.fp, io.BytesIO):
        ask("download", size=response.length)
    return response


def _report_read(event: str, args: tuple[Any, ...]) -> None:
    """Tell of reading a file that the trials have made, which may be a cache, or of settings."""
    if event == "open" and not args[2] & _WRITING_FLAGS and _is_path(args[0]):
        with suppress(OSError, ValueError):
            path = os.fsdecode(args[0])
            if os.stat(path).st_ctime >= SETTINGS["reads_since"] or path.endswith(_SETTINGS_FILES):
                ask("read", path=os.path.realpath(path))


def _announce_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and args[2] & _WRITING_FLAGS:
        _announce("write", args[0])
    elif event == "sqlite3.connect" and "mode=ro" not in (name := os.fsdecode(args[0])):
        name = name[5:].partition("?")[0] if name.startswith("file:") else name
        for suffix in ("", "-journal", "-wal", "-shm") if name not in ("", ":memory:") else ():
            _announce("write", name + suffix)
    elif event in _CHANGING_EVENTS:
        how, *places = _CHANGING_EVENTS[event]
        _announce(
            how, *(_in_folder(args[path], handle and args[handle]) for path, handle in places)
        )


def _announce_call(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _announce("write", next(filter(_is_path, (*args, *kwargs.values())), None))
    return write(*args, **kwargs)


def _announce_h5(open: Callable[..., Any], name: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
    if mode != "r":
        _announce("write", name)
    return open(name, mode, *args, **kwargs)


def _announce(how: str, *paths: Any) -> None:
    """Wait until lrsearch has kept what is at these paths."""
    names = [os.path.join(os.getcwd(), os.fsdecode(path)) for path in paths if _is_path(path)]
    if names:
        ask("change", how=how, paths=names)


def _in_folder(path: Any, handle: int | None) -> Any:
    if handle in (None, -1) or not _is_path(path):
        return path
    return os.path.join(_folder_of(handle), os.fsdecode(path))


def _folder_of(handle: Any) -> str:
    """`shutil.rmtree` names files by an open folder, except on Windows."""
    if sys.platform == "darwin":
        import fcntl

        get_path = 50
        return os.fsdecode(fcntl.fcntl(handle, get_path, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{handle}")


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))
