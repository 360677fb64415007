"""The checks that `covey runtime test` runs on a build.

Start with `suite.py`, which lists them. Each is a function of a `BuildUnderTest`, from `subject.py`.
"""
