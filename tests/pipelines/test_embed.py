"""--encoder and Embed, through the jobs."""

import http.server
import os
import shutil
import stat
import subprocess
import sys
import threading
from multiprocessing import Pipe
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import pipelines
from imaging_io import open_dataset
from imaging_io.errors import JobError, UsageError
from pipelines import dicom, repack, wsi
from tests.commands import ROOT, run_command, wait_for
from tests.dicom_files import write_series
from tests.encoders import plain_vectors, save_timm
from tests.slide_files import picture, write_svs
from transforms import Embed, ListInputs, MapSamples, ReadSlide, SlideSettings, TileAndFilter, WriteDataset
from transforms.embed import kept
from transforms.embed.client import Facts, ModelSpec
from transforms.embed.recipe import EncoderRecipe

pytestmark = pytest.mark.frameworks

PLAIN = ("--tissue_filter=none", "--encoding=png", "--store=image,embedding")


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides").mkdir()
    for number in range(3):
        write_svs(tmp_path / "slides" / f"{number}.svs", picture(320, 256, seed=number))
    return tmp_path / "slides"


def arrays(folder, name):
    return np.stack([record[name] for record in open_dataset(folder)])


def test_slides_get_the_plain_models_vectors_and_append_by_the_weights(tmp_path, slides, capsys):
    model, out = save_timm(tmp_path / "model"), tmp_path / "out"
    flags = [f"--input={slides}", f"--output={out}", *PLAIN, "--workers=2", "--batch_size=7"]
    assert wsi.main([*flags, f"--encoder={tmp_path / 'model'}", "--exclude=*/2.svs"]) == 0
    manifest = open_dataset(out).manifest
    assert (manifest.settings["sample_size"], manifest.settings["stain"]) == (32, "none")
    assert manifest.pixels["encoder"]["mean"] == [0.5, 0.4, 0.3] and len(manifest.pixels["encoder"]["weights"]) == 64

    shutil.move(tmp_path / "model", tmp_path / "moved")
    save_timm(tmp_path / "model", seed=1)
    assert wsi.main([*flags, f"--encoder={tmp_path / 'model'}", "--mode=append"]) == 2
    assert "other weights" in capsys.readouterr().err
    assert wsi.main([*flags, f"--encoder={tmp_path / 'moved'}", "--mode=append"]) == 0
    assert len(open_dataset(out)) == 240
    np.testing.assert_allclose(arrays(out, "embedding"), plain_vectors(model, arrays(out, "image") / 255), atol=1e-4)


def test_windowed_slices_get_vectors(tmp_path, capsys):
    model, out = save_timm(tmp_path / "model"), tmp_path / "out"
    write_series(tmp_path / "ct", 1)
    flags = [f"--input={tmp_path / 'ct'}", f"--output={out}", f"--encoder={tmp_path / 'model'}"]
    assert dicom.main(flags) == 2
    assert "needs a --window" in capsys.readouterr().err
    assert dicom.main([*flags, "--window=bone", "--store=image,embedding"]) == 0
    images = arrays(out, "image")
    assert images.shape == (4, 32, 32, 1)
    np.testing.assert_allclose(arrays(out, "embedding"), plain_vectors(model, images), atol=1e-4)


def test_repack_embeds_a_stored_dataset_and_new_slides_get_the_same_vectors(tmp_path, slides, capsys, monkeypatch):
    model, tiles, out = save_timm(tmp_path / "model"), tmp_path / "tiles", tmp_path / "out"
    assert wsi.main([f"--input={slides}", f"--output={tiles}", *PLAIN[:2], "--sample_size=32", "--stain=none"]) == 0
    encoder = f"--encoder={tmp_path / 'model'}"
    assert repack.main([f"--input={tiles}", f"--output={out}", encoder, "--shard_mb=0.03"]) == 0
    assert "image" not in open_dataset(out).features
    assert all(path.stat().st_size <= 30_000 for path in out.glob("train/*"))
    np.testing.assert_allclose(arrays(out, "embedding"), plain_vectors(model, arrays(tiles, "image") / 255), atol=1e-4)
    assert repack.main([f"--input={out}", f"--output={tmp_path / 'again'}", encoder]) == 2
    assert "stores no images" in capsys.readouterr().err

    monkeypatch.setattr(kept, "connect_worker", loads := mock.Mock(wraps=kept.connect_worker))
    for name in "12":
        new = [record["embedding"] for record in pipelines.preprocess(slides / f"{name}.svs", like=out)]
        np.testing.assert_allclose(new, [record["embedding"] for record in open_dataset(out).slide(name)], atol=1e-5)
    assert loads.call_count == 1
    save_timm(tmp_path / "model", seed=1)
    with pytest.raises(UsageError, match="had other contents"):
        pipelines.preprocess(slides / "1.svs", like=out)


def test_a_kept_model_is_replaced_if_it_died_and_let_go_after_a_fault_or_a_pause(monkeypatch):
    spec, ends = ModelSpec("key", EncoderRecipe("", "own", "head"), None, None, (), None, None), []

    def connect(spec):
        ours, theirs = Pipe()
        theirs.send((Facts("digest", "head"), 16))
        ends.append(theirs)
        return ours

    def loads(weights="digest", fault=lambda: None):
        with kept.keeping_model(weights):
            kept.KEEPER.get().load(spec)
            fault()
        return len(ends)

    monkeypatch.setattr(kept, "connect_worker", connect)
    assert (loads(), loads(), loads("other")) == (1, 1, 2) and ends[0].poll()
    ends[1].close()
    assert loads() == 3
    with pytest.raises(ZeroDivisionError):
        loads(fault=lambda: 1 / 0)
    assert ends[2].poll()
    monkeypatch.setattr(kept, "KEPT_SECONDS", 0)
    assert loads() == 4 and ends[3].poll(30)


def test_neither_the_launcher_nor_a_worker_imports_torch(tmp_path, slides):
    save_timm(tmp_path / "model")
    flags = [f"--input={slides}", f"--output={tmp_path / 'out'}", f"--encoder={tmp_path / 'model'}", *PLAIN]
    command = [sys.executable, "-X", "importtime", "-m", "pipelines.wsi", *flags]  # forked workers report too
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "threadpoolctl" in imported and "torch" not in imported
    assert arrays(tmp_path / "out", "embedding").shape == (240, 24)


def run_own(slides, out, model, step=lambda sample: sample, **more):
    def build(pipeline, settings):
        samples = pipeline | ListInputs(settings) | ReadSlide(settings) | TileAndFilter(settings)
        samples | Embed(settings, model) | MapSamples(step) | WriteDataset(settings)

    options = {"tissue_filter": "none", "sample_size": 32, "encoding": "png", "workers": 2}
    return pipelines.run(build, SlideSettings(input=slides, output=out, **options | more))


def module_of(forward):
    def make():
        import torch

        return type("Own", (torch.nn.Module,), {"forward": lambda _, images: forward(images)})()

    return make


def test_workers_share_one_private_model_that_fits_its_batch_to_the_memory_and_ends(tmp_path, slides):
    def forward(images):
        import torch

        if len(images) > 5:
            raise torch.OutOfMemoryError
        return torch.cat([images.mean((2, 3)), torch.full((len(images), 1), os.getpid())], 1)

    def look_at_the_model(sample):
        connections = psutil.Process(int(sample.arrays["embedding"].values[3])).net_connections("all")
        (folder,) = {Path(one.laddr).parent for one in connections if one.laddr}
        return sample.with_features(folder=str(folder), mode=stat.S_IMODE(folder.stat().st_mode))

    assert run_own(slides, tmp_path / "out", module_of(forward), look_at_the_model) == 0
    vectors, record = arrays(tmp_path / "out", "embedding"), open_dataset(tmp_path / "out")[0]
    np.testing.assert_allclose(vectors[:, :3], arrays(tmp_path / "out", "image").mean((1, 2)) / 255, atol=1e-5)
    (pid,) = set(vectors[:, 3].astype(int).tolist())
    assert record["mode"] == 0o700
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    assert not os.path.exists(record["folder"])


def test_batches_are_filled_across_slides_and_each_sample_keeps_its_own_vector(tmp_path, slides):
    def forward(images):
        import torch

        return torch.cat([images.mean((2, 3)), torch.full((len(images), 1), len(images))], 1)

    assert run_own(slides, tmp_path / "out", module_of(forward), workers=1, batch_size=100) == 0
    vectors = arrays(tmp_path / "out", "embedding")
    assert sorted(vectors[:, 3]) == [40] * 40 + [100] * 200  # of three slides with 80 samples each
    np.testing.assert_allclose(vectors[:, :3], arrays(tmp_path / "out", "image").mean((1, 2)) / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda images: images.mean((2, 3)) / 0, UsageError, "not finite"),
        (lambda images: os._exit(1), JobError, "encoder's process died"),
    ],
)
def test_a_failing_model_fails_the_job(tmp_path, slides, forward, error, message):
    with pytest.raises(error, match=message):
        run_own(slides, tmp_path / "out", module_of(forward))
    assert not list(tmp_path.glob("out/train/*")) and not (tmp_path / "out/dataset.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--encoder=virchov2"], "Did you mean virchow2?"),
        (["--encoder=uni", "--device=cuda:99"], "--device=cuda:99 is not on this machine"),
        (["--encoder=owner/absent"], "the hub does not answer"),
    ],
)
def test_the_launcher_refuses_before_any_work(tmp_path, slides, capsys, flags, message):
    assert wsi.main([f"--input={slides}", f"--output={tmp_path / 'out'}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/_work/*/plan.json"))


def test_a_gated_model_is_refused_without_showing_the_token(tmp_path, slides):
    class Gated(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", self.headers["Authorization"])
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gated) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        env = os.environ | env | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_secret", "NO_PROXY": "127.0.0.1"}
        flags = [f"--input={slides}", f"--output={tmp_path / 'out'}", "--encoder=owner/gated"]
        printed = run_command("wsi", *flags, expect=2, env=env)
        hub.shutdown()
    assert "owner/gated is gated" in printed and "hf_secret" not in printed


def test_a_real_model_gives_its_own_librarys_vectors(tmp_path, slides):
    import httpx
    import timm
    from safetensors.torch import load_file

    name, env = "timm/resnet18.a1_in1k", os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "cache")}
    try:
        httpx.head(f"https://huggingface.co/{name}/resolve/main/config.json", follow_redirects=True).raise_for_status()
    except httpx.HTTPError:
        pytest.skip("the hub does not answer")
    run_command("wsi", f"--input={slides}", f"--output={tmp_path / 'out'}", f"--encoder={name}", *PLAIN, env=env)
    model = timm.create_model("resnet18.a1_in1k").eval()
    model.load_state_dict(load_file(next(tmp_path.glob("cache/**/snapshots/*/model.safetensors"))))
    model.reset_classifier(0)
    statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    expected = plain_vectors(model, arrays(tmp_path / "out", "image") / 255, *statistics)
    np.testing.assert_allclose(arrays(tmp_path / "out", "embedding"), expected, atol=1e-4)
