"""The database: its tables, its transactions, and the queries for each kind of record.

Times come from two clocks. `wall_time` is in seconds since the epoch. `now` is on the uptime clock,
which runs only while a server does (see `uptime`).
"""
