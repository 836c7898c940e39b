"""Read logs as people keep them.

Reading has three steps, each of which works on any stretch of a log:

1. `layout.decide` gives each role its columns, from the options and a table's first rows.
2. `tables.Table.read` turns those columns into arrays (`rows.Rows`).
3. `steps.to_transitions` orders the rows, finds the episodes and pairs each row with the next.

What must be judged from the rows themselves, such as the usual step of a clock, goes through
`Layout.settle`, so that every stretch of a long log is read as its first one was.
"""
