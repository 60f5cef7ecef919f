"""The journal behind `--data-dir`. docs/storage.md specifies its format."""
