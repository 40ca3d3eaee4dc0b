import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainer.data.cache import cached, digest
from trainer.data.files import checksum, find_files
from trainer.data.hub import names_dataset
from trainer.errors import DataError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("data/b.csv", "data/a.csv", "data/more/c.csv", "data/.hidden", "x[1]/d.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("data", "abc"),
        ("data/*.csv", "ab"),
        ("data/**/*.csv", "abc"),
        (["data/b.csv", "data/*.csv"], "ba"),
        ("x[1]/*.csv", "d"),
    ],
)
def test_files_come_once_each_in_a_fixed_order(folder, spec, names):
    assert "".join(path.stem for path in find_files(spec, "task.train")) == names


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("dta/a.csv", r"does not exist\. Did you mean data/a\.csv\?"),
        ("data/*.json", "no file matches"),
        ("", "is empty"),
        ([], "is empty"),
    ],
)
def test_a_path_to_nothing_names_its_setting(folder, spec, message):
    with pytest.raises(DataError, match=f"task.train.*{message}"):
        find_files(spec, "task.train")


def test_only_what_cannot_be_a_path_is_taken_for_a_hub_data_set(folder):
    assert all(map(names_dataset, ["hf://data/more", "owner/name", "owner/name:test"]))
    assert not any(map(names_dataset, ["data/more", "data/missing", "owner/name.csv", "name"]))


def test_a_checksum_follows_content_and_order_but_not_names(folder):
    a, b, _ = find_files("data", "task.train")
    before = checksum([a, b])
    assert checksum([b, a]) != before
    moved = a.rename("moved.csv")
    assert checksum([moved, b]) == before
    moved.write_text("changed")
    assert checksum([moved, b]) != before


def test_a_digest_tells_values_apart():
    values = [["a", "b"], ["ab"], {"a": b"1"}, {"a": b"2"}, 1, "1", None]
    assert len(set(map(digest, values))) == len(values)


def test_preparation_happens_once_however_many_ask(folder):
    calls = []

    def prepare(into):
        calls.append(into)
        time.sleep(0.05)
        (into / "rows").write_text("whole")

    with ThreadPoolExecutor(3) as pool:
        seen = pool.map(lambda _: (cached("key", prepare) / "rows").read_text(), range(3))
    assert (list(seen), len(calls)) == (["whole"] * 3, 1)


def test_an_interrupted_preparation_leaves_nothing_to_be_mistaken_for_data(folder):
    def interrupted(into):
        (into / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("key", interrupted)
    (folder / "cache/.key.partial").mkdir()  # as a killed process leaves it
    (folder / "cache/.key.partial/half").touch()
    assert [path.name for path in cached("key", lambda to: (to / "all").touch()).iterdir()] == [
        "all"
    ]


def test_a_cache_that_cannot_be_written_names_the_variable(folder, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", "data/a.csv/cache")
    with pytest.raises(DataError, match="Set TRAINER_CACHE"):
        cached("key", print)
