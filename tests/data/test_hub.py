import pytest
from huggingface_hub import HfFileSystem

from trainer.config.compose import compose
from trainer.data.hub import dataset_arguments, names_dataset
from trainer.errors import DataError

WHOLE = {"path": "a/b", "revision": None, "name": None, "split": "validation"}
FILES = {"path": "a/b", "revision": None, "split": "train"}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("hf://a/b", WHOLE),
        ("hf://datasets/a/b", WHOLE),
        ("hf://datasets/a/b/", WHOLE),
        ("a/b@v1.0", WHOLE | {"revision": "v1.0"}),
        ("hf://a/b/20231101.en:test[:5%]", WHOLE | {"name": "20231101.en", "split": "test[:5%]"}),
        ("hf://datasets/a/b@v2/en:test", WHOLE | {"revision": "v2", "name": "en", "split": "test"}),
        ("hf://datasets/a/b@~parquet", WHOLE | {"revision": "refs/convert/parquet"}),
        ("hf://datasets/a/b/test.csv", FILES | {"data_files": "test.csv"}),
    ],
)
def test_each_form_of_a_data_sets_name(spec, expected):
    words = ["task=classify", "task.model=m", f"task.train={spec}"]
    assert compose(words).task["train"] == spec and names_dataset(spec)
    assert dataset_arguments(spec, "task.val", "validation") == expected


@pytest.mark.parametrize("revision", ["main", "refs/pr/3", "refs/convert/parquet", "my%2Fbranch"])
def test_files_are_named_as_in_the_hubs_own_file_system(revision, monkeypatch):
    monkeypatch.setattr(HfFileSystem, "_repo_and_revision_exist", lambda *_, **__: (True, None))
    spec = f"hf://datasets/a/b@{revision}/data/train-*.parquet"
    theirs, ours = HfFileSystem().resolve_path(spec), dataset_arguments(spec, "task.train", "train")
    assert ours["path"] == theirs.repo_id and ours["revision"] == theirs.revision
    assert ours["data_files"] == theirs.path_in_repo


@pytest.mark.parametrize("spec", ["hf://a", "hf://datasets/a", "hf://a/b@", "hf://a/b/c.csv:test"])
def test_other_forms_are_refused(spec):
    with pytest.raises(DataError, match="OWNER/NAME"):
        dataset_arguments(spec, "task.train", "train")
