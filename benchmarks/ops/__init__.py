"""For each op, a function from its inputs to a `Case`: the SDK's program, its peers and its check."""
