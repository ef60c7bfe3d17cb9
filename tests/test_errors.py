"""A call of ours that does not fit a library is never reported as the user's damaged file."""

import pytest

import minimal_ccd
from minimal_ccd.tabular.table import formats
from minimal_ccd.tabular.table.layout import Layout
from minimal_ccd.tabular.table.table import read_table
from tests.helpers import TINY
from tests.tabular.table.writers import WRITERS


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("tokenizers.Tokenizer", TINY),
        ("jinja2.Template.render", TINY),
        ("huggingface_hub.HfApi", "nobody/nothing"),
    ],
)
def test_loading_a_model(monkeypatch, library, name):
    monkeypatch.setattr(library, lambda: None)
    with pytest.raises((TypeError, AttributeError)):
        minimal_ccd.load_model(name)


@pytest.mark.parametrize("kind", ["csv", "xlsx", "Parquet", "SPSS"])
def test_reading_a_table(monkeypatch, tmp_path, kind):
    (tmp_path / "table").write_bytes(WRITERS[kind]([["a", "b"], [1, 2]]))
    for library in ("chardet.detect", "openpyxl.load_workbook", "pyarrow.parquet.ParquetFile"):
        monkeypatch.setattr(library, lambda: None)
    monkeypatch.setattr(formats, "_READSTAT", "import pyreadstat; pyreadstat.read_sav()")
    with pytest.raises(TypeError):
        read_table(tmp_path / "table", Layout(), ["a"])
