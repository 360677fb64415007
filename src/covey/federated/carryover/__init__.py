"""Refusing a task whose result depends on what an earlier call left in the process, outside `client.state`.

That takes two findings. `flow` reads the task's source for the `places` whose old contents can reach its result, and
`snapshot` shows that a call has really changed one of them. `guard` puts the two together: start there.
`follower`, `origins` and `code` serve `flow`. No task is run twice, and nothing of the app's is changed.
"""
