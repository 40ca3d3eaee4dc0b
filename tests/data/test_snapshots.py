"""DataFrames, Datasets and folders from save_to_disk give the rows that Python shows for them."""

import io
import shutil

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from trainer.data.cache import cache_root
from trainer.data.rows import Column, ColumnRequest
from trainer.data.snapshots import snapshot, with_snapshots
from trainer.data.table import Table
from trainer.errors import ConfigError, DataError


def rows_of(spec, key="task.train", column="text"):
    spec = str(spec) if hasattr(spec, "exists") else with_snapshots(spec, key)
    return list(Table(spec, key).rows(ColumnRequest([Column(column, "task.text")], all_cells=True)))


def cells(spec, key="task.train"):
    return [row.cells for row in rows_of(spec, key)]


def numbered(count):
    rows = {"text": [f"row {n}" for n in range(count)], "label": [n % 2 for n in range(count)]}
    return datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=[*"ny"]))


def as_shown(dataset):
    return [row | {"label": "ny"[row["label"]]} for row in dataset]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["a", np.nan, None], ["a", None, None]),
        (pd.array(["a", pd.NA, "NA"], "string"), ["a", None, "NA"]),
        ([1.5, np.nan, 2], [1.5, None, 2.0]),
        (pd.array([1, None, 2**60], "Int64"), [1, None, 2**60]),
        ([True, None, False], [True, None, False]),
        (["a", 1, 2.5], ["a", 1, 2.5]),
        (pd.Categorical(["x", None, "y"]), ["x", None, "y"]),
        (pd.Categorical([3, 4, None]), [3, 4, None]),
        (pd.cut([1, 5, 9], [0, 5, 9]), ["(0, 5]", "(0, 5]", "(5, 9]"]),
        (pd.to_datetime(["2024-01-02", None, None]), ["2024-01-02 00:00:00", None, None]),
        (pd.arrays.SparseArray([0, 0, 2]), [0, 0, 2]),
        ([np.array(["a", "b"]), ("c",), np.nan], [["a", "b"], ["c"], None]),
        ([[], [None], {"b", "a"}], [[], [None], ["a", "b"]]),
        (pd.array([[1], [], None], pd.ArrowDtype(pa.list_(pa.int8()))), [[1], [], None]),
        (
            [[{"a": np.int64(1)}], [{"b": {"c": "d"}}], "[]"],
            [[{"a": 1}], [{"b": {"c": "d"}}], "[]"],
        ),
        ([b"\xff", None, b""], [b"\xff", None, b""]),
        (["\ud83d", "é", "1"], None),
    ],
)
def test_a_dataframes_cells_keep_their_meaning(column, expected):
    frame = pd.DataFrame({"text": pd.Series(column, dtype=object if expected is None else None)})
    found = [row["text"] for row in cells(frame)]
    assert repr(found) == repr(column if expected is None else expected)


def test_rows_are_found_by_position_and_only_a_named_index_is_a_column():
    frame = pd.DataFrame({"text": [*"abc"], 0: [1, 2, 3]}, index=[7, 7, 2])
    assert cells(frame) == [{"text": text, "0": n} for n, text in enumerate("abc", 1)]
    assert cells(frame.set_index("text")) == cells(frame)
    assert rows_of(frame)[2].place == f"{snapshot(frame, 'task.train')}, position 2"


def test_the_name_depends_on_the_rows_alone():
    frame = pd.DataFrame({"text": [f"row {n}" for n in range(600)], "label": range(600)})
    name = snapshot(frame.iloc[3:500], "task.train")
    rebuilt = pd.concat([frame.iloc[3:77], frame.iloc[77:500]]).astype({"text": object})
    assert snapshot(rebuilt.reset_index(drop=True), "task.val") == name
    frame.loc[499, "label"] = 0
    assert snapshot(frame.iloc[3:500], "task.train") != name
    assert cells(name)[-1] == {"text": "row 499", "label": 499}


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.shuffle(seed=1),
        lambda rows: rows.filter(lambda row: row["label"] == 1),
        lambda rows: rows.select([5, 5, 299, 0]),
        lambda rows: rows.select(range(7, 280)).shuffle(seed=2).sort("label"),
        lambda rows: datasets.concatenate_datasets([rows.shard(3, 1), rows.shard(3, 0)]),
    ],
)
def test_a_dataset_gives_its_rows_in_its_order_with_classes_by_name(change, tmp_path):
    dataset = change(numbered(300))
    assert cells(dataset.with_format("numpy")) == as_shown(dataset)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    assert cells(tmp_path / "saved") == as_shown(dataset)


def test_a_datasets_json_feature_is_decoded():
    rows = [
        {"text": "a", "calls": [{"to": "f", "with": value}]} for value in ({"x": 1}, {"y": [2]})
    ]
    calls = datasets.List({"to": datasets.Value("string"), "with": datasets.Json()})
    features = datasets.Features({"text": datasets.Value("string"), "calls": calls})
    assert cells(datasets.Dataset.from_list(rows, features)) == rows


def test_an_image_in_a_cell_keeps_its_pixels_and_is_upright():
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    (turned := Image.fromarray(pixels)).getexif()[0x0112] = 3
    found = cells(pd.DataFrame({"text": [turned, "a.png", None]}))
    assert np.array_equal(Image.open(io.BytesIO(found[0]["text"]["bytes"])), pixels[::-1, ::-1])
    assert [row["text"] for row in found[1:]] == [{"bytes": None, "path": "a.png"}, None]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_datasetdict_gives_each_setting_its_split(is_saved, tmp_path):
    splits = datasets.DatasetDict(train=numbered(5), dev=numbered(3), other=numbered(2))
    if is_saved:
        splits.save_to_disk(tmp_path)
        datasets.load_from_disk(tmp_path).map(lambda row: {"text": "leaves a file behind"})
        assert len(cells(tmp_path / "other", "task.test")) == 2
    given = tmp_path if is_saved else splits
    assert cells(given) == as_shown(splits["train"])
    assert cells(given, "task.mix.a.val") == as_shown(splits["dev"])
    with pytest.raises(DataError, match=r"has no split 'test'. It has 'train', 'dev', 'other'"):
        cells(given, "task.test")


def test_a_damaged_folder_is_refused(tmp_path):
    numbered(2000).save_to_disk(tmp_path)
    (shard,) = tmp_path.glob("*.arrow")
    whole = shard.read_bytes()
    with pa.BufferReader(whole) as reader:
        pa.ipc.open_stream(reader).read_next_batch()
        after_one_batch = reader.tell()
    for content in (whole[:after_one_batch], whole[:100] + whole[-8:], b""):
        shard.write_bytes(content)
        with pytest.raises(DataError, match="is damaged or not an Arrow file"):
            cells(tmp_path)
    shard.unlink()
    with pytest.raises(DataError, match=r"00001\.arrow"):
        cells(tmp_path)
    (tmp_path / "state.json").write_text("{")
    with pytest.raises(DataError, match=r"state\.json is missing or damaged"):
        cells(tmp_path)


def test_a_feather_file_is_read(tmp_path):
    pd.DataFrame({"text": ["a", None]}).to_feather(tmp_path / "a.feather")
    assert cells(tmp_path / "a.feather") == [{"text": "a"}, {"text": None}]


def test_a_copy_that_is_gone_or_damaged_is_refused_until_the_rows_are_given_again():
    frame = pd.DataFrame({"text": ["to be lost"]})
    folder = cache_root() / (name := snapshot(frame, "task.train"))
    file = folder / f"{name}.arrow"
    altered = file.read_bytes().replace(b"lost", b"last")
    for damage in (lambda: file.write_bytes(altered), lambda: shutil.rmtree(folder)):
        damage()
        with pytest.raises(DataError, match="Give the same rows again"):
            cells(name)
        assert cells(frame) == cells(name) == [{"text": "to be lost"}]


def test_what_cannot_stand_for_a_file_is_refused():
    rows = numbered(3)
    for given, message in [
        (rows.to_iterable_dataset(), "is an IterableDataset"),
        (rows.with_transform(lambda batch: batch), "with a transform"),
        (rows.select([]), "is an empty Dataset"),
        (pd.DataFrame({"text": []}), "is an empty DataFrame"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "2 columns are called 'text'"),
        (pd.DataFrame({"text": [{(1, 2): 3}]}), "the column 'text' cannot be read"),
    ]:
        with pytest.raises(DataError, match=message):
            cells(given)
    with pytest.raises(ConfigError, match=r"task\.model cannot be a Dataset"):
        with_snapshots({"task": {"model": rows}})
