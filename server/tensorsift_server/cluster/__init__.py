"""Sharded tensors, whose rows are partitioned among shard processes. docs/cluster.md has the design.

A shard's rows of a tensor are its *part*. `gateway` coordinates calls, `rules` says how each op is split, and
`shard` runs the subprograms that result. Only `ray_transport` imports Ray.
"""
