"""Refusing a task whose result depends on what an earlier call left in the process, outside `client.state`.

The hooks of an app's own transforms are watched in the same way.

That takes two findings. `flow` reads the task's source for the `places` whose old contents can reach its result, and
`snapshot` shows that a call has really changed one of them. `guard` puts the two together: start there.
`flow` follows calls, on top of `statements` and `expressions`, with the help of `scopes`, `origins` and `code`.
No task is run twice, and nothing of the app's is changed.
"""
