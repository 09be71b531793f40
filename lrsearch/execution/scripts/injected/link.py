"""The settings that lrsearch gave to this process, and the line back to it."""

from __future__ import annotations

import json
import os
import socket
import threading
from typing import Any

SETTINGS: dict[str, Any] = json.loads(os.environ["LRSEARCH_HOOK"])
_own = threading.local()


def ask(kind: str, **content: Any) -> Any:
    """Send a message, and wait for its answer. A process whose lrsearch has gone ends at once."""
    message = {"token": SETTINGS["token"], "kind": kind, "content": content}
    try:
        if getattr(_own, "pid", None) != os.getpid():  # a fork must not share its parent's line
            with socket.socket() as connection:
                connection.settimeout(None)
                connection.connect(("127.0.0.1", SETTINGS["port"]))
                _own.line, _own.pid = connection.makefile("rwb"), os.getpid()
        _own.line.write(json.dumps(message).encode() + b"\n")
        _own.line.flush()
        return json.loads(_own.line.readline())
    except (OSError, ValueError):
        os._exit(1)
