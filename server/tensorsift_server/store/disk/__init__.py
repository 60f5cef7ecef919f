"""The durable journal, which `--data-dir` turns on. docs/storage.md specifies its format."""
