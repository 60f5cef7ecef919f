"""Compiled plans: small programs that only read, as flat lists of launches that the event loop runs at once.

No commit can begin during such a run, so it needs no transaction or reader, and its values fit in one scratch
buffer. A compiled plan serves inputs and tables of any length.

It never fails a call. If a call is large, invalid or unusual, it gives up, and the interpreter starts afresh.
"""
