import subprocess
import sys

import numpy as np
import pytest
import zarr

from capmill.runtime.errors import CapmillError
from capmill.storage.features import DamagedStoreError, StreamStore
from capmill.storage.files import read_record, write_atomically

VECTORS = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float16)


def test_an_entry_is_one_file_that_plain_zarr_opens(tmp_path):
    store = StreamStore(tmp_path)
    store.write("abc", VECTORS)
    (path,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (zarr.open_array(zarr.storage.ZipStore(path), mode="r")[:] == VECTORS).all()


def test_damage_is_never_read_as_numbers(tmp_path):
    store, rng = StreamStore(tmp_path), np.random.default_rng(0)
    store.write("abc", VECTORS)
    content, detected_count = store.get_path("abc").read_bytes(), 0
    for offset in rng.integers(len(content), size=150):
        for damaged in (
            content[:offset],
            content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :],
        ):
            store.get_path("abc").write_bytes(damaged)
            try:
                assert (store.read("abc") == VECTORS).all()  # the bit was one that nothing reads
            except DamagedStoreError:
                detected_count += 1
    assert detected_count > 250 and store.read_metadata("other") is None


def test_concurrent_writers_leave_complete_entries(tmp_path):
    script = (
        "import sys, pathlib, numpy; from capmill.storage.features import StreamStore\n"
        "store = StreamStore(pathlib.Path(sys.argv[1]))\n"
        "for n in range(200): store.write(f'a{n % 5}', numpy.full((8, 512), n % 5, 'float16')); store.read(f'a{n % 5}')"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, tmp_path]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert all((StreamStore(tmp_path).read(f"a{n}") == n).all() for n in range(5))


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "a") as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"format": 2}')
    with pytest.raises(CapmillError, match="newer capmill"):
        read_record(tmp_path / "a.json")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_file_keeps_its_permissions(tmp_path, mode):
    (target := tmp_path / "corrections.jsonl").write_text("old")
    target.chmod(mode)
    with write_atomically(target) as partial:
        partial.write_text("new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", mode)


def test_a_rewritten_directory_keeps_its_permissions(tmp_path):
    (target := tmp_path / "model").mkdir(0o700)
    with write_atomically(target) as partial:
        partial.mkdir(0o755)
    assert target.stat().st_mode & 0o777 == 0o700


def test_a_directory_that_replaces_a_file_keeps_its_execute_bits(tmp_path):
    (target := tmp_path / "model").touch(0o600)
    with write_atomically(target) as partial:
        partial.mkdir(0o700)
    assert target.stat().st_mode & 0o777 == 0o700
