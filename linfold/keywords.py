"""Messages name options as the command line does. This respells them for a caller in Python."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from linfold.errors import LinfoldError

_QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'|(?<!\w)"(?:[^"\\]|\\.)*\""""
_FLAG = r"(?<![^\s(`])--(?P<name>[a-z][a-z0-9]*(?:-[a-z0-9]+)*)"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_WORDS = {
    "missing": "impute|drop|error",
    "decimal": "[.,]",
    "quote": "none",
    "solver": "auto|newton|lbfgs|gd",
    "link": "identity|logit|log|probit|cloglog|inverse",
    "family": "gaussian|binomial|poisson|gamma|inverse-gaussian|tweedie|negative-binomial",
    "shrinkage": "auto",
    "neighbor-search": "exact|approximate",
}
"""The words that are an option's value, and not prose, when they follow it."""

_PHRASES = {
    "--model logistic or lda": "LogisticRegression or LinearDiscriminantAnalysis",
    "--model logistic": "LogisticRegression",
    "--model lda": "LinearDiscriminantAnalysis",
    "--model linear": "LinearRegression",
    "--model log-linear": "LogLinearRegression",
    "--model glm": "GLM",
    "--no-intercept": "fit_intercept=False",
    "--robust": "robust=True",
    "--project": "project=True",
    "--save": "save()",
    "--memory-limit": "Dask's setting linfold.memory-limit",
    "--scratch": "Dask's setting linfold.scratch",
}


@dataclass(frozen=True)
class Keywords:
    """Any `--some-option` becomes `some_option=`. Users' paths text, which messages quote, is left as it is."""

    phrases: Mapping[str, str] = field(default_factory=dict)
    """What this caller says otherwise, such as `C=` for `--alpha`."""
    paths: Collection[str] = ()
    """The caller's file names, which messages do not quote."""

    def __call__(self, message: str) -> str:
        if "--" not in message:
            return message
        phrases = _PHRASES | dict(self.phrases)
        paths = [re.escape(path) for path in sorted(self.paths, key=len, reverse=True) if path and path in message]
        known = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
        values = "|".join(rf"(?<=--{name} )(?:{words})" for name, words in _WORDS.items())
        pattern = (
            rf"{'|'.join([*paths, _QUOTED])}|(?<![^\s(`])(?P<phrase>{known})(?![\w-]|\.\d)"
            rf"|{_FLAG}(?: (?:(?P<number>{_NUMBER})|(?P<word>{values}))(?![\w-]))?"
        )

        def respelled(found: re.Match[str]) -> str:
            if not found["name"]:
                return phrases[found["phrase"]] if found["phrase"] else found[0]
            value = f'"{found["word"]}"' if found["word"] else found["number"] or ""
            return f"{found['name'].replace('-', '_')}={value}"

        return re.sub(pattern, respelled, message)

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except LinfoldError as error:
            error.args = tuple(self(arg) if isinstance(arg, str) else arg for arg in error.args)
            raise
