"""Where the ranks' secret comes from."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_ringstrategy.backend.bootstrap import handover, secret
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.bootstrap.secret import FILE_NAME, Source, find_secret

TEXT = "5f" * 32


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LIGHTNING_RING_SECRET")
    monkeypatch.setattr(handover, "current", None)
    return tmp_path / FILE_NAME


def find(_=None):
    return find_secret(trust_network=False)


def write(file, content, mode=0o600):
    file.write_bytes(content)
    file.chmod(mode)


def test_ranks_that_start_at_once_make_one_private_file(file):
    with ThreadPoolExecutor(16) as threads:
        [found] = set(threads.map(find, range(16)))
    assert file.stat().st_mode & 0o777 == 0o600
    assert len(bytes.fromhex(file.read_text())) == 32
    file.unlink()
    assert find().key != found.key


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", " {} "])
def test_a_file_and_the_variable_give_one_key_however_it_was_saved(form, file, monkeypatch):
    write(file, form.format(TEXT).encode())
    from_file = find()
    monkeypatch.setenv("LIGHTNING_RING_SECRET", TEXT)
    assert (from_file.source, find().source) == (Source.FILE, Source.VARIABLE)
    assert from_file.key == find().key
    assert TEXT not in repr(from_file)


def test_the_strongest_source_wins(file, monkeypatch):
    assert find_secret(trust_network=True).source is Source.NONE
    monkeypatch.setenv("LIGHTNING_RING_SECRET", TEXT)
    assert find_secret(trust_network=True).source is Source.VARIABLE
    handover.current = Handover.for_ranks(0, 2, 4)  # another host starts the rest
    assert find().source is Source.VARIABLE
    keys = {find().key}
    for _ in range(2):
        handover.current = Handover.for_ranks(0, 2, 2)
        keys.add(find().key)
    assert len(keys) == 3
    assert not file.exists()


def test_a_user_with_no_home_gets_a_file_among_the_temporary_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert find() == find()
    assert (tmp_path / f"{FILE_NAME}-{os.getuid()}").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "mode", "kind", "words"),
    [
        (TEXT.encode(), 0o644, PermissionError, "chmod 600"),
        (TEXT.encode(), 0o620, PermissionError, "chmod 600"),
        (b"\r\n", 0o600, ValueError, "holds no secret"),
        (b"x" * 5000, 0o600, ValueError, "too long"),
    ],
)
def test_an_unfit_file_is_refused_and_left_alone(content, mode, kind, words, file, monkeypatch):
    monkeypatch.setattr(secret, "_WRITER_SECONDS", 0.05)
    write(file, content, mode)
    with pytest.raises(kind, match=words) as caught:
        find()
    assert str(file) in str(caught.value)
    assert file.read_bytes() == content


def test_what_is_not_the_users_own_file_is_refused(file, monkeypatch):
    for make, remove in (os.mkfifo, os.unlink), (os.mkdir, os.rmdir):
        make(file, 0o700)
        with pytest.raises(PermissionError, match="not a file of this user's"):
            find()
        remove(file)
    write(file, TEXT.encode())
    monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="not a file of this user's"):
        find()
