"""Tables that are spread over shards. Only `actors` imports Ray; docs/cluster.md has the design."""
