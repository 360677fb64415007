"""Jobs, tasks, nodes, tokens and events: one implementation, on SQLite and on PostgreSQL.

Start with `tables.py`. Each query is a function of a connection, and `Database.run` makes one transaction of it.
"""
