"""What people see in a terminal: lines, tracebacks and exit codes.

Start with `terminal.py`. `reporting.py` turns a command's errors into a message and an exit code.
"""
