"""The `tensorsift` command."""
