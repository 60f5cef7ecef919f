"""The coordinator: it splits a call among the shards, merges their results and decides commits."""
