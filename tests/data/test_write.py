import csv
import json

import pytest

from trainer.data.write import write_rows
from trainer.errors import ConfigError, DataError

ROWS = [{"text": 'é, "b"\nc', "score": 0.5}, {"text": "d", "extra": [1]}]


def cells(path, separator=","):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("new/out.TSV", "\t")])
def test_a_table_has_every_column_of_every_row(tmp_path, name, separator):
    assert write_rows(iter(ROWS), tmp_path / name) == 2
    expected = [["text", "score", "extra"], ['é, "b"\nc', "0.5", ""], ["d", "", "[1]"]]
    assert cells(tmp_path / name, separator) == expected


def test_json_is_valid_in_every_form(tmp_path, capsys):
    rows, expected = [*ROWS, {"score": float("nan")}], [*ROWS, {"score": None}]
    for path in (tmp_path / "out.json", tmp_path / "out.jsonl", None):
        write_rows(rows, path)
    assert json.loads((tmp_path / "out.json").read_bytes()) == expected
    for lines in ((tmp_path / "out.jsonl").read_bytes(), capsys.readouterr().out):
        assert list(map(json.loads, lines.splitlines())) == expected


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "＝A1"])
def test_no_cell_or_column_name_can_become_a_formula(tmp_path, text):
    write_rows([{text: text}], tmp_path / "out.csv")
    assert cells(tmp_path / "out.csv") == [[f"'{text}"], [f"'{text}"]]


def test_negative_numbers_stay_numbers(tmp_path):
    write_rows([{"a": -1.5, "b": "-1,5"}], tmp_path / "out.csv")
    assert cells(tmp_path / "out.csv")[1] == ["-1.5", "-1,5"]


def test_a_failure_leaves_the_earlier_file_as_it_was(tmp_path):
    def failing():
        yield ROWS[0]
        raise DataError("a bad row")

    (tmp_path / "out.jsonl").write_text("earlier")
    with pytest.raises(DataError, match="a bad row"):
        write_rows(failing(), tmp_path / "out.jsonl")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"\.csv, \.tsv, \.jsonl or \.json"):
        write_rows(ROWS, tmp_path / "out.xlsx")
