"""Predicting with a trained model, and writing the files that do so without lrsearch.

An export holds copies of `script.py` and of all that it imports. So those modules import only each
other, never a package's `__init__`, and need no library beyond those in its requirements.txt.
"""
