"""A damaged checkpoint raises on every rank, and names itself."""

import functools
import http.server
import io
import os
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from harness import ranks
from harness.fitting import Regression, flat, loader, make_trainer

from lightning_ringstrategy.checkpoint.checksums import damage

STAGES = "fit", "validate", "test", "predict"


class Model(Regression):
    def validation_step(self, batch, index):
        pass

    test_step = validation_step


def run(stage, path):
    """The weights that it has loaded."""
    trainer = make_trainer(1, limit_val_batches=int(stage != "fit"))
    getattr(trainer, stage)(model := Model(seed=1), loader(4, 2), ckpt_path=path)
    return flat(model)


def trained(rank, folder):
    """The weights, their file, and that file with one bit of them flipped."""
    os.chdir(folder)
    trainer = make_trainer(1, limit_val_batches=0)
    trainer.fit(model := Model(), loader(4, 2))
    trainer.save_checkpoint("whole.ckpt")
    whole = Path("whole.ckpt").read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(model.net[2].weight.detach().numpy().tobytes()) + 9] ^= 4
    return flat(model), whole, bytes(flipped)


def load_damaged(rank, folder):
    weights, whole, flipped = trained(rank, folder)
    for path in f"{rank}/a.ckpt", "memory://a.ckpt":
        with fsspec.open(path, "wb") as file:
            file.write(flipped if rank == 1 else whole)
        for stage in STAGES:
            with pytest.raises(ValueError, match=r"a\.ckpt on .* is damaged.* by rank 1\."):
                run(stage, path)
    return [torch.equal(run(stage, Path("whole.ckpt")), weights) for stage in STAGES]


def test_one_ranks_damaged_copy_raises_on_all(tmp_path):
    assert ranks.run(load_damaged, 2, tmp_path) == [[True] * len(STAGES)] * 2


def load_without_checksums(rank, folder):
    weights, *_ = trained(rank, folder)
    checkpoint = torch.load("whole.ckpt")
    torch.save(checkpoint, "legacy.ckpt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    torch.save(checkpoint, "off.ckpt")
    with pytest.raises(FileNotFoundError, match=r"missing\.ckpt"):
        run("fit", "missing.ckpt")
    return [torch.equal(run("fit", name), weights) for name in ("legacy.ckpt", "off.ckpt")]


def test_files_without_checksums_still_load(tmp_path):
    assert ranks.run(load_without_checksums, 1, tmp_path) == [[True, True]]


def download(rank, folder):
    weights, _, flipped = trained(rank, folder)
    Path("flipped.ckpt").write_bytes(flipped)
    torch.hub.set_dir(folder / "hub")
    os.environ["no_proxy"] = "127.0.0.1"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(ValueError, match=rf"{url}/flipped\.ckpt .* is damaged"):
            run("test", f"{url}/flipped.ckpt")
        return torch.equal(run("test", f"{url}/whole.ckpt"), weights)


def test_a_download_is_checked(tmp_path):
    assert ranks.run(download, 1, tmp_path) == [True]


@pytest.mark.parametrize("everywhere", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_flipped_bit_is_found_or_changes_nothing(tmp_path, everywhere):
    """Headers have no checksum, and torch reads them with another library than the check does."""
    saved = {"a": torch.arange(5.0), "b": torch.arange(5.0) + 7, "step": 3}
    torch.save(saved, buffer := io.BytesIO())
    whole, file, wrong = buffer.getvalue(), tmp_path / "a.ckpt", []
    listed = whole.rindex(b"archive/data/1") - 46  # a tensor's entry in the zip's directory
    for at in range(len(whole)) if everywhere else [*range(4), *range(listed, listed + 46)]:
        for bit in range(8):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            if damage(str(file)) is None:
                try:
                    torch.testing.assert_close(torch.load(file), saved, rtol=0, atol=0)
                except Exception as error:
                    wrong.append((at, bit, str(error)[:120]))
    assert not wrong, wrong


@pytest.mark.parametrize("kept", [0, 2, 300, -1])
def test_a_cut_file_is_damaged(tmp_path, kept):
    torch.save(torch.ones(9), file := tmp_path / "a.ckpt")
    file.write_bytes(file.read_bytes()[:kept])
    assert "cannot be read" in damage(str(file))
