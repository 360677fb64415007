"""Reads one file as a table, however it was saved.

Start with `reading.py`. In `formats.py`, `csv`, openpyxl and pyarrow parse the file into cells. The rest does what
pandas' readers do not: `outline.py` finds the table among titles and totals, `columns.py` settles decimal marks, and
`codes.py` notices values such as -999. Each refuses what could be read in two ways.
"""
