import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tensorferry as ferry
from tensorferry.cli.demo import check_bits
from tests.cli.support import run_expecting_error, run_json
from tests.support import make_random_bytes


def test_demo_transfers_file_between_three_processes(tmp_path):
    weights = {
        "w": make_random_bytes(1 << 20).view(ml_dtypes.bfloat16),
        "q": make_random_bytes(999).view(ml_dtypes.float8_e5m2),
        "step": np.array(3),
        "none": np.zeros((0, 4), np.float32),
        "mask": np.array([True, False]),
    }
    safetensors.numpy.save_file(weights, tmp_path / "m.safetensors", {"format": "pt"})
    report = run_json("demo", tmp_path / "m.safetensors", TENSORFERRY_TOKEN="of another server")
    assert (report["tensors"], report["bytes"]) == (5, (1 << 20) + 999 + 8 + 2)
    assert report["dtypes"] == ["bfloat16", "bool", "float32", "float8_e5m2", "int64"]
    assert len(set(report["processes"].values())) == 3
    assert [entry["transport"] for entry in report["transports"]] == ["tcp", "shm"]
    assert 1 << 19 < report["resharding"]["bytes_moved"] < (1 << 19) + 5000
    assert report["delta"]["bytes_moved"] < report["bytes"] / 100


def test_demo_rejects_corrupt_file(tmp_path):
    (tmp_path / "m.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "cannot read" in run_expecting_error(1, "demo", tmp_path / "m.safetensors")


def test_check_bits_compares_bits_not_values():
    check_bits({"w": np.array([np.nan])}, {"w": np.array([np.nan])})
    with pytest.raises(ferry.Error, match="'w' arrived changed"):
        check_bits({"w": np.array([0.0])}, {"w": np.array([-0.0])})
