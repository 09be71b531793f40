"""The code that runs inside each Python process of the user's command.

That interpreter may not have lrsearch, and may be as old as Python 3.8 with torch 2.0. So these
modules import each other by relative names, and nothing else of lrsearch but the step hook.
"""
