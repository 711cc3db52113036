"""Writes docs/job.md from the job model: `python -m linfold.cli.reference > docs/job.md`."""

from linfold.cli.options import job_options
from linfold.job import GROUPS, flag

_INTRODUCTION = """\
# Job reference

<!-- Generated from linfold/job.py by `make docs`. -->

A job is one set of options, with three spellings:

```sh
linfold train loans.csv --target default --resample smote --test-size 0.3 --no-standardize
```

```toml
# linfold train --job loans.toml
data = ["loans.csv"]
target = "default"
resample = "smote"
test_size = 0.3
standardize = false
```

```python
job = linfold.Job(data=["loans.csv"], target="default", resample="smote", test_size=0.3, standardize=False)
linfold.train(job)
```

- Options on the command line override the job file. Relative paths in a job file start at its folder.
- Lists are comma-separated, or arrays in TOML and Python. Quote a name with a comma: `--drop '"a,b",c'`.
- `ordinal`, `class_weight` and `priors` are tables in TOML and dictionaries in Python:
  `priors = {no = 0.9, yes = 0.1}`.
- An unknown key, or an option that applies to none of the job's models, is an error.
- The exit status is 0 when done, 2 for wrong input or options, and 1 for anything else.

## Choosing the model

Without `--model`, the first row that matches decides, and the choice is printed.

| When | Model |
|---|---|
| `--family`, `--link` or `--power` is given | `glm` |
| `--exposure` is given | `glm`, Poisson |
| `--normal` or `--contamination` is given | `anomaly` |
| a classification option is given, or the target is text, boolean or two-valued | `logistic` |
| the target is an integer with 3 to 30 values | an error: it could be either, so give `--model` |
| otherwise | `linear` |

`linear` on a text target, with a classification option or beside a classifier is least
squares on class indicators.
"""


def reference() -> str:
    lines = [_INTRODUCTION]
    for group in GROUPS:
        lines += [f"## {group}", "", "| Option | Key | Meaning | Default |", "|---|---|---|---|"]
        for option in job_options():
            if option.group == group:
                usage = option.syntax if option.name == "data" else f"{flag(option.name)} {option.syntax}"
                key = option.name + " = false" * usage.startswith("--no-")
                cells = (f"`{usage.strip()}`".replace("|", "\\|"), f"`{key}`", option.meaning, option.default)
                lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines[:-1])


if __name__ == "__main__":
    print(reference())
