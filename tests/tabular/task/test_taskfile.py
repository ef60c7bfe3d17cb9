import pytest

from minimal_ccd import InputError, load_task
from minimal_ccd.tabular.task.dataset import load_dataset
from tests.helpers import LOANS_TASK, write_loans


def test_a_task_file_is_utf8_with_or_without_a_mark(loans_file, loans):
    loans_file.write_bytes(LOANS_TASK.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_task(loans_file) == loans
    for encoding in ("utf-16", "cp1252"):
        loans_file.write_bytes(f"# Café{LOANS_TASK}".encode(encoding))
        with pytest.raises(InputError, match="Save it as UTF-8"):
            load_task(loans_file)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("name = " + "[" * 5000 + "]" * 5000, "nested more than"),
        ("name = " + "{a = " * 5000, "nested more than"),
        ("a." * 5000 + "a = 1", "nested more than"),
        ("name = " + "9" * 5000, "not valid TOML"),
        ("#" * 1_000_000, "more than the limit"),
    ],
    ids=["brackets", "braces", "dots", "digits", "size"],
)
def test_a_task_file_past_a_limit_is_refused(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        load_task(write_loans(tmp_path, task=line + LOANS_TASK))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Decide the loan."', '""', "description is missing or empty."),
        ('"Decide the loan."', '["a"]', "description must be one value"),
        ('values = "Male"', "values = []", "groups.majority.values is missing or empty."),
        ('values = "Male"', 'values = [["Male"]]', "groups.majority.values must be one value"),
        ('name = "men"', 'nam = "men"', "majority has no setting 'nam'. Did you mean 'name'?"),
        ('["age", "job", "sex"]\n', '[1, "sex"]\n', "features must be a table of settings."),
        ("data = { ", 'data = { header = "no", ', "data.header must be true or false."),
        ("data = { ", 'data = { decimal = ";", ', "data.decimal must be '.' or ','."),
        ("data = { ", 'data = { dates = "%Q", ', 'data.dates must be "day-first"'),
        ('file = "loans.csv"', 'url = "http://127.0.0.1"', "data.sha256 be its 64-digit hash"),
        ("loans.csv", "\\u0000", "data.file is not valid."),
        ("loans.csv", "~nobody-by-this-name/loans.csv", "No such file"),
    ],
)
def test_a_wrong_setting_is_named_in_full(tmp_path, old, new, message):
    assert old in LOANS_TASK
    with pytest.raises(InputError) as refusal:
        load_dataset(load_task(write_loans(tmp_path, task=LOANS_TASK.replace(old, new))))
    assert message in str(refusal.value)
