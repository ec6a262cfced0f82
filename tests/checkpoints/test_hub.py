"""Loading from a local mock hub, over HTTP."""

import dataclasses
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from PIL import Image

import vaezoo
import vaezoo.diffusers
from tests.checkpoints.test_loading import same_weights
from tests.diffusion_decoder import ltx25
from tests.media import photo
from tests.mock_hub import TOKEN, serving
from tests.processes import python
from tests.zoo import oracle, published_as, small
from vaezoo._registry import DATA, RECORDS


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "hub") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, huggingface_hub.file_download):  # Version 0.34 has a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        server.variables = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path / "cache"}
        server.variables |= {"HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
        yield server


def test_only_the_autoencoder_is_downloaded_and_only_once(hub):
    vae = small("qwen")
    vaezoo.save(vae, hub.root / "Qwen/Qwen-Image/vae")
    vaezoo.save(vae, hub.root / "Qwen/Qwen-Image/transformer")
    for source in ("qwen-image-vae", "Qwen/Qwen-Image", "Qwen/Qwen-Image/vae"):
        same_weights(vaezoo.load(source), vae)
    assert hub.downloads == [
        "Qwen/Qwen-Image/vae/config.json",
        "Qwen/Qwen-Image/vae/diffusion_pytorch_model.safetensors",
    ]
    requests = hub.requests
    same_weights(vaezoo.load("qwen-image-vae", local_files_only=True), vae)
    with pytest.raises(vaezoo.CheckpointError, match="not in the local cache, and offline"):
        vaezoo.load("wan2.1-vae", local_files_only=True)
    assert hub.requests == requests


@pytest.mark.slow
def test_the_two_names_of_ltx_25_get_their_own_files_and_a_repo_its_vae(hub):
    authors, theirs, convolutional = ltx25(), ltx25("ltx-2.5-diffusers-vae", decoder_t_emb_dim=4), small("ltx2")
    vaezoo.save(authors, hub.root / "Lightricks/LTX-2.5/vae/ltx-2.5-video-vae-bf16.safetensors", "ltx")
    vaezoo.save(theirs, hub.root / "Lightricks/LTX-2.5-Diffusers/diffusion_decoder")
    vaezoo.save(convolutional, hub.root / "Lightricks/LTX-2.5-Diffusers/vae")
    with published_as("ltx-2.5-vae", authors):
        same_weights(vaezoo.load("ltx-2.5-vae"), authors)
    same_weights(vaezoo.load("ltx-2.5-diffusers-vae"), theirs)
    same_weights(vaezoo.load("Lightricks/LTX-2.5-Diffusers"), convolutional)


def test_subfolders_variants_shards_and_revisions(hub):
    vae, other = small("kl"), small("wan")
    oracle(vae).save_pretrained(hub.root / "a/b", variant="fp16", max_shard_size="20KB")
    vaezoo.save(other, hub.root / "a/b/second")
    vaezoo.save(other, hub.root / "a/b@v2/vae")
    for options in ({}, {"variant": "fp16"}, {"local_files_only": True}):
        same_weights(vaezoo.load("a/b", **options), vae)
    same_weights(vaezoo.load("a/b", subfolder="second"), other)
    same_weights(vaezoo.load("a/b", revision="v2"), other)
    for options, words in (({"revision": "v3"}, "no revision 'v3'"), ({"variant": "ema"}, "variant 'ema'")):
        with pytest.raises(vaezoo.CheckpointError, match=words):
            vaezoo.load("a/b", **options)


def test_original_files_and_renamed_owners(hub):
    wan, cogvideox = small("wan"), small("cogvideox")
    vaezoo.save(wan, hub.root / "Wan-AI/Wan2.1-T2V-14B/Wan2.1_VAE.pth", "wan")
    vaezoo.save(cogvideox, hub.root / "THUDM/CogVideoX-5b/vae")
    for source in ("Wan-AI/Wan2.1-T2V-14B", "Wan-AI/Wan2.1-T2V-14B/Wan2.1_VAE.pth"):
        assert vaezoo.load(source).arch.statistics() == wan.arch.statistics()
    link = "https://huggingface.co/Wan-AI/Wan2.1-T2V-14B/blob/main/Wan2.1_VAE.pth"
    same_weights(vaezoo.diffusers.AutoencoderKLWan.from_single_file(link), wan)
    for source in ("cogvideox-5b-vae", "zai-org/CogVideoX-5b", "THUDM/CogVideoX-5b"):
        same_weights(vaezoo.load(source), cogvideox)


@pytest.mark.skipif(not hasattr(huggingface_hub, "resolve_revision"), reason="This huggingface-hub is too old.")
def test_a_mirror_that_serves_by_commit_only(hub):
    vae = small("kl")
    vaezoo.save(vae, hub.root / "a/b")
    (hub.root / "a/b/MIRROR").touch()
    for options in ({}, {"local_files_only": True}):
        same_weights(vaezoo.load("a/b", **options), vae)
    with pytest.raises(vaezoo.CheckpointError, match="the hub has no"):
        vaezoo.load("a/b", subfolder="absent")


def test_gated_and_missing_repos_say_what_to_do(hub):
    vae, repo = small("kl"), hub.root / "black-forest-labs/FLUX.1-schnell"
    vaezoo.save(vae, repo / "vae")
    (repo / "GATED").touch()
    with pytest.raises(vaezoo.CheckpointError, match=r"gated. Accept its terms at .*FLUX\.1-schnell.*hf auth login"):
        vaezoo.load("flux1-vae")
    same_weights(vaezoo.load("flux1-vae", token=TOKEN), vae)
    with pytest.raises(vaezoo.CheckpointError, match=r"no/such: .*Check the spelling"):
        vaezoo.load("no/such")


def test_the_true_cause_of_a_failed_download_is_passed_on(hub, tmp_path):
    for name in ("a/forbidden", "a/fine", "black-forest-labs/FLUX.2-dev"):
        vaezoo.save(small("kl"), hub.root / name / "vae")
    (hub.root / "a/forbidden/FORBIDDEN").write_text("Please enable access to public gated repositories")
    (hub.root / "black-forest-labs/FLUX.2-dev/GATED").touch()
    (tmp_path / "file").touch()
    for source, options, words in (
        ("a/forbidden", {}, "HTTP 403.*enable access to public gated"),
        ("a/fine", {"cache_dir": tmp_path / "file" / "cache"}, "cannot be written.*Not a directory"),
        ("flux2-vae", {}, "gated.*klein-4B"),
    ):
        with pytest.raises(vaezoo.CheckpointError, match=words):
            vaezoo.load(source, **options)


def test_a_model_that_is_not_on_the_hub_is_downloaded_once(hub, monkeypatch):
    vae, record = small("taehv", latent_channels=16), RECORDS["taew2.1"]
    vaezoo.save(vae, hub.root / "a/b/tiny.safetensors")
    monkeypatch.setitem(
        RECORDS, "taew2.1", dataclasses.replace(record, url=f"{hub.url}/a/b/resolve/main/tiny.safetensors")
    )
    with pytest.raises(vaezoo.CheckpointError, match="offline"):
        vaezoo.load("taew2.1", local_files_only=True)
    for _ in range(2):
        same_weights(vaezoo.load("taew2.1"), vae)
    assert hub.downloads == ["a/b/tiny.safetensors"]


@pytest.mark.slow
def test_a_photograph_goes_through_full_size_qwen_image_and_comes_back(hub, tmp_path):
    torch.manual_seed(0)
    vaezoo.save(vaezoo.create("qwen-image-vae", dtype=torch.bfloat16), hub.root / "Qwen/Qwen-Image/vae")
    Image.open(DATA / "sample.jpg").resize((151, 100)).save(tmp_path / "cat.jpg")
    command = ("-m", "vaezoo", "roundtrip", "qwen-image-vae", tmp_path / "cat.jpg", "-o", tmp_path / "out.png")
    assert "(1, 16, 13, 19)" in python(*command, **hub.variables).stdout
    assert Image.open(tmp_path / "out.png").size == (151, 100)
    requests = hub.requests
    python("-m", "weights_convert", "inspect", "qwen-image-vae", **hub.variables | {"HF_HUB_OFFLINE": 1})
    assert hub.requests == requests
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_a_published_checkpoint_is_checked_against_diffusers(hub, tmp_path):
    photo().save(tmp_path / "a.png")
    vaezoo.save(vaezoo.load("demo-vae"), hub.root / "Wan-AI/Wan2.2-TI2V-5B-Diffusers/vae")
    output = python("-m", "vaezoo", "check", "wan2.2-vae", tmp_path / "a.png", "--size=32", **hub.variables).stdout
    assert "clip        decode  diffusers" in output
    assert output.endswith("agree\n")


def test_a_missing_local_path_is_called_that(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"^runs/a: there is no such file or folder"):
        vaezoo.load("runs/a")
    (tmp_path / "runs").mkdir()
    requests = hub.requests
    for path in ("runs/a", "runs/a/vae", "runs/a/model.safetensors", "configs/a.json"):
        with pytest.raises(FileNotFoundError, match="there is no such file") as error:
            vaezoo.load(path)
        assert "token" not in str(error.value)
    assert hub.requests == requests
    vaezoo.save(vae := small("qwen"), hub.root / "Qwen/Qwen-Image/vae")
    vaezoo.save(vae, hub.root / "runs/a")
    (tmp_path / "Qwen").mkdir()
    same_weights(vaezoo.load("Qwen/Qwen-Image"), vae)
    same_weights(vaezoo.load("runs/a", revision="main"), vae)
