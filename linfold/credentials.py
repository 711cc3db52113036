"""Keeps the credentials that a URL may carry out of everything that is printed or stored."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

MASK = "***"

_CREDENTIALS = re.compile(
    r"""(?P<start> (?: (?P<web>https?|hdfs) | (?<!http)(?<!https)(?<!hdfs) ) :// )
        (?: (?(web) (?! (?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\da-f:]+\]) : \d+ / ) )   # a host, port and path with an @
            (?P<login> [^\s/:]* : (?!:) \S* )     # user and password, which may hold slashes
          | (?(web) (?P<token>[^\s/:@]+) | (?!) )     # a token in place of the user
        ) (?=@)
    """,
    re.VERBOSE,
)
_QUERY = re.compile(r"""(://[^\s?]*\?)([^\s/=]+=[^\s'"]*)""")  # as in a signed URL; a glob's ? has no =


def conceal(text: str) -> str:
    """The text with the credentials and queries of its URLs masked."""
    return _QUERY.sub(rf"\1{MASK}", _CREDENTIALS.sub(rf"\g<start>{MASK}", text))


def secrets_in(url: str) -> list[str]:
    """The passwords, tokens and queries themselves, which libraries may cite without the URL around them."""
    passwords = [found["token"] or found["login"].split(":", 1)[1] for found in _CREDENTIALS.finditer(url)]
    secrets = [*passwords, *(query for _, query in _QUERY.findall(url))]
    return [secret for secret in dict.fromkeys([*secrets, *map(unquote, secrets)]) if secret]


def masked(message: str, secrets: Iterable[str]) -> str:
    """A library's message on one line, without these secrets or those of any URL."""
    message = conceal(" ".join(message.split()))
    for secret in secrets:
        message = message.replace(secret, MASK)
    return message
