"""A shard: it stores some rows of each sharded tensor, and runs the gateway's subprograms."""
