"""Options in, text out."""

import os
import sys
from io import TextIOWrapper
from typing import NoReturn

from linfold.cli.options import parse
from linfold.credentials import conceal
from linfold.errors import InputError, LinfoldError


def main() -> NoReturn:
    if sys.getfilesystemencoding() == "ascii":  # the C locale, in which no name or path could hold an accent
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command, options = parse(sys.argv[1:])
        from linfold.cli.commands import execute

        execute(command, options)
    except LinfoldError as error:
        print(f"linfold: {conceal(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("linfold: Interrupted.", file=sys.stderr, flush=True)
        os._exit(1)  # the run is marked already; an orderly exit would wait for threads that still compute
    sys.exit(0)
