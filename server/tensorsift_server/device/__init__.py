"""Devices: their memory budgets and worker threads, and the choice of a device for each program."""
