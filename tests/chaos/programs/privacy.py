"""The terms of the private jobs, which their checks need too."""

NOISE, DELTA = 1.4375, 1e-5  # a number that is found nowhere in a run's journal but in its charges
