import gzip
import os

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data.formats import plain, text
from trainer.data.formats.text import read_text
from trainer.errors import DataError

SAMPLE = "Café “au lait” costs 3 €.\n\nA second paragraph.\n"


def saved(tmp_path, content, name="input.txt"):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending, pack):
    content = pack(SAMPLE.replace("\n", ending).encode(encoding))
    assert read_text(saved(tmp_path, content)) == SAMPLE


def test_the_encoding_is_judged_by_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 7)
    late = "plain text\n" * 20 + "naïve\n"
    assert read_text(saved(tmp_path, late.encode("cp1252"))) == late
    assert read_text(saved(tmp_path, late.encode())) == late


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.7 and more", "binary file"),
        (b"one line\nand a stray\0 zero\nin the text\n", "line 2 has a zero byte"),
        (b"one line\nand a stray\0 zero\nin the text!\n", "line 2 has a zero byte"),
        ("café\n".encode() + "thé\n".encode("cp1252"), "line 1 has UTF-8 text and line 2"),
        ("Привет, как дела?\n".encode("cp1251"), "not in UTF-8, UTF-16 or Windows-1252"),
        (b"\xef\xbb\xbfone\ntw\xe9\n", "line 2: the file starts as UTF-8"),
        (gzip.compress(SAMPLE.encode() * 50, mtime=0)[:-12], "damaged gzip"),
    ],
)
def test_what_is_not_text_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_text(saved(tmp_path, content))


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("pipe", "a pipe"), (".", "a folder"), ("gone", "does not exist")]:
        with pytest.raises(DataError, match=message):
            read_text(tmp_path / name)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("ab \n", max_size=80))
def test_the_pieces_of_a_document_join_up_again(document):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "PIECE_CHARACTERS", 8)
        pieces = list(plain.pieces(document))
    assert "".join(pieces) == document
    assert max(map(len, pieces)) <= 24
