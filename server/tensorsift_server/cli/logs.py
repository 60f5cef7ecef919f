"""The server's log, on standard error: plain lines for a terminal, and JSON lines for anything else."""

import logging
import sys

from pythonjsonlogger.json import JsonFormatter


def configure() -> None:
    handler = logging.StreamHandler()
    if sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        names = {"levelname": "level", "exc_info": "traceback"}
        handler.setFormatter(JsonFormatter(["levelname", "message"], rename_fields=names, timestamp="time"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
