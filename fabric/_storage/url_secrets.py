"""Keeping the passwords and signatures of URLs out of messages."""

import contextlib
import re
from collections.abc import Iterator

from fabric.errors import FabricError

_SECRETS = [
    re.compile(r"(?i)(https?:/+)([^\s/]+)(?=@)"),  # on the web, a token may stand in the place of the user
    re.compile(r"(\w:/+[^\s/:@]*:)(?!\d+/)(\S+)(?=@)"),  # a password, which may hold a slash, but not a port
    re.compile(r"""(\w:/+[^\s?]*\?)([^\s'"]*[^\s'".,:])"""),  # a query
]
"""Each matches what comes before a secret, and the secret."""


def hide_secrets(text: str, url: str = "") -> str:
    """`text`, with `***` for the secrets of each URL in it, and for those of `url` wherever they stand."""
    for pattern in _SECRETS:
        for _, secret in pattern.findall(url):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        text = pattern.sub(r"\1***", text)
    return text


@contextlib.contextmanager
def errors_without_secrets(url: str = "") -> Iterator[None]:
    """Replace an error that shows a secret, itself or through its causes, by one that has no secret and no cause."""
    try:
        yield
    except Exception as error:
        if all(hide_secrets(str(link), url) == str(link) for link in _chain(error)):
            raise
        text = hide_secrets(str(error), url)
        if isinstance(error, FabricError):
            clean: Exception = type(error)(text)
        else:
            clean = (OSError if isinstance(error, OSError) else RuntimeError)(f"{type(error).__name__}: {text}")
        if isinstance(error, OSError) and isinstance(clean, OSError):
            clean.errno = error.errno
        try:
            raise clean from None
        finally:
            clean.__context__ = None  # `from None` only hides it from Python's own traceback


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        chain += [cause for cause in (link.__cause__, link.__context__) if cause is not None and cause not in chain]
    return chain
