"""Python imports this file as it starts, because `lrsearch tune` puts its folder on PYTHONPATH.

It starts the code in ../injected, and then runs the `sitecustomize` that it has displaced.
"""

import importlib
import importlib.util
import os
import sys
import types


def _start() -> None:
    startup = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != startup]
    if sys.version_info >= (3, 8) and "LRSEARCH_HOOK" in os.environ:
        # Two empty packages stand in for lrsearch's own, which this interpreter may not run.
        scripts = os.path.dirname(startup)
        for name, folder in ("_lrsearch", os.path.dirname(scripts)), ("_lrsearch.scripts", scripts):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [folder]
        importlib.import_module("_lrsearch.scripts.injected.start").start(startup)
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
