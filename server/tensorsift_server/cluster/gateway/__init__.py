"""The gateway: it splits a call among the shards, merges their results and coordinates commits."""
