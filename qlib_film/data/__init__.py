"""Convert saved files or a raw store to a Qlib directory.

`source` reads files into a `bar_buffer` and `side_tables`; `plan` merges them with the stored tables; `batches` checks,
adjusts and writes the bars; `pool_files` adds the pools; `publish` commits. `convert` is the entry point.
"""
