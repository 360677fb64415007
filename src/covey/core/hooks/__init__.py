"""What Covey wraps in the libraries of a script that knows nothing of it.

Each file has the `MODULES` that it wraps, and a function `wrap` for `core.import_hook.AfterImport`. A release that
lacks what is to be wrapped is left as it is. A custom job's guard loads these files by their paths, in any Python, so
they use the standard library alone.
"""
