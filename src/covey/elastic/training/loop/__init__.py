"""Running a script's loops: counting steps, saving between them, and finding the way back after a restart.

Start with `runner.py`. What a loop yields comes from a `LoopSource`, of which `data/` has several.
`catching_up.py` finds the way back, and `variables.py` keeps the script's own variables that its loops carry.
`capturing.py` gathers what a save holds, and `current_step.py` and `exit_saves.py` save in mid-step.
"""
