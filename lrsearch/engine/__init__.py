"""One run, from its study to its finished folder. Start reading at `launch.py`."""
