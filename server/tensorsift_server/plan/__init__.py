"""From a request to the steps that run it."""
