import subprocess
import sys
from pathlib import Path

import pytest

from linfold import InputError, Job
from linfold.cli.options import parse
from linfold.cli.reference import reference
from linfold.credentials import conceal, secrets_in


def job_of(line):
    return Job.of(parse(["train", *line.split()])[1])


def test_options_toml_and_python_spell_the_same_job(tmp_path):
    (tmp_path / "job.toml").write_text(
        """
        data = ["a.csv", "s3://bucket/b.csv"]
        target = "y"
        model = ["lda", "logistic"]
        alpha = [0.1, 1]
        test-size = 0.3
        standardize = false
        positive = -1
        class_weight = { "-1" = 5 }
        ordinal = { size = ["S", "M"], grade = [3, 1] }
        """
    )
    typed = job_of(
        f"{tmp_path}/a.csv --target y s3://bucket/b.csv --model lda,logistic --alpha 0.1,1 --test-size 0.3 "
        "--no-standardize --positive -1 --class-weight -1=5 --ordinal size=S,M --ordinal grade=3,1"
    )
    assert typed == Job.from_file(tmp_path / "job.toml") == Job(**typed.options())
    assert (typed.alpha, typed.ordinal["grade"], typed.class_weight) == ((0.1, 1.0), ("3", "1"), {"-1": 5})


def test_options_override_the_file(tmp_path):
    (tmp_path / "job.toml").write_text('data = "a.csv"\nseed = 1\nworkers = 2\ntest = "b.csv"\n', "utf-8-sig")
    job = Job.from_file(tmp_path / "job.toml", seed="2", test_size="0.5")
    assert (job.seed, job.workers, job.test, job.test_size) == (2, 2, None, 0.5)


def test_a_quoted_name_may_hold_a_comma():
    assert Job(data="a,b.csv", drop='"price, net", b').drop == ("price, net", "b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--target y", "No data"),
        ("a.csv --tar y", "--tar"),
        ("a.csv --model forest", "--model cannot be 'forest'.*'logistic'"),
        ("a.csv --alpha -1", "--alpha cannot be '-1'.*'auto'.*greater than or equal to 0"),
        ("a.csv --model=", "--model is empty"),
        ("a.csv --alpha nan", "--alpha"),
        ("a.csv --test-size 20", "--test-size cannot be '20'"),
        ("a.csv --threshold 1.5", "--threshold"),
        ("a.csv --memory-limit lots", "--memory-limit cannot be 'lots'.*512MB"),
        ("a.csv --ordinal size", "COLUMN=LOWEST"),
        ("a.csv --promote", "--register"),
        ("a.csv --metric f1", "--metric needs"),
        ("a.csv --test b.csv --test-size 0.1", "together"),
    ],
)
def test_wrong_options_are_named(line, message):
    with pytest.raises(InputError, match=message):
        job_of(line)


@pytest.mark.parametrize(
    ("text", "message"), [('data = "a"\ntaget = "y"', "'taget'.*'target'"), ("data = a", "line 1")]
)
def test_wrong_job_files_are_named(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Job.from_file(tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr@t@bucket/a.csv", "s3://***@bucket/a.csv"),
        ("https://token@example.org/a.csv?sig=abc&x=1", "https://***@example.org/a.csv?***"),
        ("zip://a.csv::sftp://me:secret@example.org/a.zip", "zip://a.csv::sftp://***@example.org/a.zip"),
        ("s3://KEY:7/abc@bucket/a.csv", "s3://***@bucket/a.csv"),
        ("https://me:7/abc@example.org/a.csv", "https://***@example.org/a.csv"),
        ("sftp://me@corp.org:p%40ss@example.org/a.csv", "sftp://***@example.org/a.csv"),
        ("s3://bucket/part-?.csv", None),
        ("s3://bucket/part-?/day=1/*.csv", None),
        ("http://localhost:8000/me@home.csv", None),
        ("abfs://container@account/a.csv", None),
    ],
)
def test_only_credentials_are_masked(url, shown):
    job = Job(data=url)
    assert job.data == (url,)
    assert job.options()["data"] == [conceal(url)] == [shown or url]
    assert bool(secrets_in(url)) == bool(shown)
    assert not any(secret in f"{job}{job!r}{job.model_dump_json()}" for secret in secrets_in(url))


def test_help_lists_the_groups_without_loading_the_libraries():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "linfold", "train", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(f"\n{group}:\n" in done.stdout for group in ("Data", "Model", "Imbalance", "Validation", "Running"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"numpy", "prefect", "mlflow", "dask", "rich"}


def test_a_wrong_option_is_one_line_and_status_2():
    done = subprocess.run(
        [sys.executable, "-m", "linfold", "train", "a.csv", "--cv", "1"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "job.md").read_text("utf-8") == reference() + "\n", "run `make docs`"
