"""Logs of any length, as passes that summarise stretches of transitions and merge the summaries.

`opening.open_log` is the way in. A log in memory, a log streamed from shards and a log on a Dask
cluster offer the same two things: a `survey`, with counts and bounded samples, and `fold`.
"""
