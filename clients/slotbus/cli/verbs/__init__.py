"""Each module here has a typer `app` with some verbs.

All of them are loaded for `--help`, so each imports what it needs inside its functions.
"""
