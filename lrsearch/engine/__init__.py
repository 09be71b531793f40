"""One run, from its study to its finished folder. Start reading at `loop.py`."""
