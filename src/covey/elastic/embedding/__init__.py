"""An embedding table that takes any int64 as an id, and grows as ids arrive. Start at `table.py`.

A look-up goes from `inputs` through `keys`, `spread` and `exchange` to each owner's `shard`. A shard keeps its rows in
a `store`, which has `columns` and an `index`, and applies `optimizers`, `admission` and `eviction` to them. `gradients`
gathers a step's gradients, which `clipping` and `discarding` act on. `absence` notices ranks that will never join a
call. `files` exports and loads tables, `settings` checks their options, and `misuse` notices scripts that would train
them wrongly.
"""
