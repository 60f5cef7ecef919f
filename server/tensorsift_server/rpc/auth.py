"""Authentication by bearer token, and authorisation of calls."""

import asyncio
import functools
import hashlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tensorsift import FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated
from tensorsift_server.execute.request import UNRESTRICTED, Grant
from tensorsift_server.plan.program import Program

log = logging.getLogger(__name__)

# Taking the end of `TOKEN write #general/` as a comment would leave that token unconfined.
_COMMENT = re.compile(r"^\s*#.*|\s#(\s.*|$)")
_LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` also splits where an editor shows no new line.
_ROLES = ("read", "write")
WATCH_SECONDS = 0.5
#: For how many polls a changed token file must stay the same to take effect: if valid, and if not or empty.
_VALID_POLLS, _INVALID_POLLS = 1, 6


class Access:
    """The tokens in force, read from a file. With no file, every caller may do everything."""

    def __init__(self, token_file: Path | None = None, read_only: bool = False) -> None:
        self.read_only = read_only
        self._token_file = token_file
        self._secret = secrets.token_bytes(32)
        self._grants: dict[bytes, Grant] | None = None
        #: The file's bytes at the last poll, and for how many polls they have been the same.
        self._seen, self._polls = b"", 0
        #: The file's bytes when it last took effect.
        self._loaded = b""
        if token_file:
            self._loaded = _read(token_file)
            self._grants = self._keyed(_parse(self._loaded, token_file))

    def reload(self) -> None:
        """Read the token file again. If it is not valid, the tokens stay as they were."""
        assert self._token_file
        try:
            self._replace(_read(self._token_file))
        except InvalidArgument as error:
            log.error("keeping the old tokens: %s", error)

    async def watch(self) -> None:
        """Poll the token file. Call it every `WATCH_SECONDS`.

        A change takes effect only once the file is stable: half of the line `TOKEN read` would allow writes.
        """
        path, loaded = self._token_file, self._loaded
        try:
            if not path or not await asyncio.to_thread(path.is_file):  # A pipe can be read only once.
                return
            raw = await asyncio.to_thread(_read, path)
        except (InvalidArgument, OSError):
            return
        if self._loaded != loaded:  # A reload has overtaken this poll, whose bytes may be older.
            return
        self._seen, self._polls = raw, self._polls + 1 if raw == self._seen else 0
        if self._polls not in (_VALID_POLLS, _INVALID_POLLS) or raw == self._loaded:
            return
        try:
            self._replace(raw)
        except InvalidArgument as error:
            if self._polls == _INVALID_POLLS:
                self._withdraw(raw, error)

    def _replace(self, raw: bytes) -> None:
        assert self._token_file
        self._grants, self._loaded = self._keyed(_parse(raw, self._token_file)), raw
        log.info("reloaded %d tokens from %s", len(self._grants), self._token_file)

    def _withdraw(self, raw: bytes, error: InvalidArgument) -> None:
        """Apply an invalid file: it grants nothing new, but the tokens that it lacks are withdrawn.

        A file that has words but none of the tokens is taken for the wrong file, and changes nothing.
        """
        assert self._grants is not None
        lines = _LINE_END.split(raw.decode(json.detect_encoding(raw), errors="replace"))
        words = {self._fingerprint(word) for line in lines for word in _COMMENT.sub("", line).split()}
        kept = {key: grant for key, grant in self._grants.items() if key in words}
        if kept or not words:
            log.error("keeping only the %d old tokens that the file still has: %s", len(kept), error)
            self._grants, self._loaded = kept, raw
        else:
            log.error("keeping the old tokens: %s", error)

    def authenticate(self, authorization: Callable[[], Sequence[str]]) -> Grant:
        """The grant of a request. `authorization` gives the values of that header, if they are needed."""
        if self._grants is None:
            return UNRESTRICTED
        values = authorization()
        scheme, _, token = values[0].partition(" ") if len(values) == 1 else ("", "", "")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "NO_TOKEN", "this server needs a token; send one, as `authorization: Bearer TOKEN`"
            )
        if grant := self._grants.get(self._fingerprint(token.strip())):
            return grant
        raise Unauthenticated("UNKNOWN_TOKEN", "this server does not know the token that was sent")

    def authorise(self, grant: Grant, program: Program, guarded: Iterable[str] = ()) -> None:
        """Refuse a program that the grant does not allow. `guarded` has the names whose etags are checked."""
        if program.writes or program.deletes:
            self.authorise_write(grant)
        if grant.prefix:
            read, written = program.read_write_set(guarded)
            for name in sorted(read | written):
                grant.check_name(name)

    def authorise_write(self, grant: Grant) -> None:
        if self.read_only:
            raise FailedPrecondition("READ_ONLY", "this server is read-only, so it refuses every write")
        if not grant.writes:
            raise PermissionDenied("READ_TOKEN", "this token may only read; use a write token")

    def _fingerprint(self, token: str) -> bytes:
        """A keyed hash. Comparing these instead of tokens means that timing reveals nothing of a token."""
        return hashlib.blake2b(token.encode(errors="replace"), key=self._secret).digest()

    def _keyed(self, grants: dict[str, Grant]) -> dict[bytes, Grant]:
        return {self._fingerprint(token): grant for token, grant in grants.items()}


def read_tokens(path: Path) -> dict[str, Grant]:
    return _parse(_read(path), path)


def _bad_file(path: Path, problem: str) -> InvalidArgument:
    return InvalidArgument("BAD_TOKEN_FILE", f"cannot use the token file {path}: {problem}")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _bad_file(path, str(error.strerror)) from None


def _parse(raw: bytes, path: Path) -> dict[str, Grant]:
    """Parse lines of `TOKEN [read|write [PREFIX]]`. Errors quote nothing, since any word may be a token."""
    bad = functools.partial(_bad_file, path)
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8 or UTF-16, as Notepad saves them.
    except UnicodeDecodeError:
        raise bad("it is not Unicode text; save it as UTF-8") from None
    grants: dict[str, Grant] = {}
    for number, line in enumerate(_LINE_END.split(text), 1):
        if not (words := _COMMENT.sub("", line).strip().split(maxsplit=2)):
            continue
        token, role, prefix = words + ["", "write", ""][len(words) :]
        if not (token.isascii() and token.isprintable()):
            raise bad(f"the token on line {number} is not printable ASCII")
        if token.lower() in _ROLES:
            raise bad(f"line {number} starts with read or write; put its token first")
        if role.lower() not in _ROLES:
            raise bad(f"the second word of line {number} is neither read nor write; use TOKEN read PREFIX")
        if not prefix.isprintable():
            raise bad(f"the prefix on line {number} has a tab or another character that no name can have")
        if token in grants:
            raise bad(f"the token on line {number} is on an earlier line too; list it once")
        grants[token] = Grant(hashlib.sha256(token.encode()).digest(), role.lower() == "write", prefix)
    if not grants:
        raise bad("it has no tokens; put one on each line")
    return grants
