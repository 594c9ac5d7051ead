import h5py
import numpy as np

from capmill.datasets.corpus import Clip
from capmill.features.imported import read_imported_features


def read_shapes(paths, *names):
    results = read_imported_features(
        [str(path) for path in paths], [Clip(name, "train", []) for name in names]
    )
    return [entry if isinstance(entry, str) else entry.shape for _, entry in results]


def test_hdf5_with_varying_lengths_a_stray_key_and_a_file_for_each_split(tmp_path):
    with (
        h5py.File(tmp_path / "train.hdf5", "w") as train,
        h5py.File(tmp_path / "test.h5", "w") as test,
    ):
        train["video0"], train["video1"], train["max_len"] = np.ones((3, 6)), np.ones((9, 6)), 9
        test["video2"], test["video1"] = np.ones((1, 6)), np.ones((2, 6))
    first, ambiguous, third, absent = read_shapes(
        [tmp_path], "video0.mp4", "video1", "video2", "video3"
    )
    assert (first, third, absent) == ((3, 6), (1, 6), "missing") and ambiguous.startswith("in both")


def test_npy_files_of_every_shape(tmp_path):
    arrays = {
        "a": np.ones((4, 6)), "b.mp4": np.ones((1, 4, 6)), "c": np.ones(6), "empty": np.ones((0, 6)), "nan": np.full((4, 6), np.nan),
        "narrow": np.ones((4, 5)), "deep": np.ones((2, 4, 6)), "huge": np.full(6, 1e6), "pickled": np.array([{}]), "a_fps": np.array(25.0),
    }  # fmt: skip
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    results = read_shapes(
        [tmp_path], "a", "b", "c", "empty", "nan", "narrow", "deep", "huge", "pickled"
    )
    assert results[:5] == [(4, 6), (4, 6), (1, 6), "empty", "not finite"]
    assert [reason.split()[0] for reason in results[5:]] == ["5", "shaped", "beyond", "not"]
