"""Keeps the credentials that a URL may carry out of everything that is printed or stored."""

import re

MASK = "***"

_CREDENTIALS = re.compile(
    r"""(?<=://) [^\s/:@]* : (?!\d+/|:) \S* (?=@)     # user and password, which may hold slashes
      | (?: (?<=http://) | (?<=https://) ) [^\s/:@]+ (?=@)     # a token in place of the user
    """,
    re.VERBOSE,
)
_QUERY = re.compile(r"""(://[^\s?]*\?)([^\s/=]+=[^\s'"]*)""")  # as in a signed URL; a glob's ? has no =


def conceal(text: str) -> str:
    """The text with the credentials and queries of its URLs masked."""
    return _QUERY.sub(rf"\1{MASK}", _CREDENTIALS.sub(MASK, text))


def secrets_in(url: str) -> list[str]:
    """The passwords, tokens and queries themselves, which libraries may cite without the URL around them."""
    passwords = [credentials.split(":", 1)[-1] for credentials in _CREDENTIALS.findall(url)]
    return [secret for secret in (*passwords, *(query for _, query in _QUERY.findall(url))) if secret]
