"""Undoing what a trial does to the user's files.

A trial is held before each change until the `Journal` has kept what is there. On Linux the kernel
holds it (`syscalls`). Elsewhere its Python processes ask first, and a `scan` looks for the rest.
"""
