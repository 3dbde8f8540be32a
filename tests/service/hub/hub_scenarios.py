"""What people do with unmodified Hugging Face clients.

The clients read their settings when they are imported, so `test_hub` runs this file in processes of their own:
`python hub_scenarios.py SCENARIO OWNER`, in an empty folder.
"""

import os
import random
import subprocess
import sys
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import pytest
from huggingface_hub import errors

api = hub.HfApi()


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {name: path.read_bytes() for path in files if ".cache" not in (name := path.relative_to(folder).as_posix())}


def hf(*arguments):
    subprocess.run([Path(sys.executable).with_name("hf"), *arguments], check=True)


def files(owner):
    repo, folder = f"{owner}/files", Path("files")
    (folder / "deep" / "er").mkdir(parents=True)
    # Xet sends noise raw, text as LZ4, and floats grouped by byte.
    noise = random.Random(owner).randbytes(1_500_001)
    floats = np.random.default_rng(len(owner)).normal(size=400_001).astype(np.float32).tobytes()
    text = " ".join(map(str, range(300_000))).encode()
    written = {"noise": noise, "twin": noise, "deep/floats": floats, "deep/er/é text": text, "empty": b""}
    for name, content in (written | {"README.md": b"---\nlicense: mit\n---\n# Card"}).items():
        (folder / name).write_bytes(content)

    assert api.create_repo(repo).repo_id == api.create_repo(repo, exist_ok=True).repo_id == repo
    assert api.list_repo_files(repo) == []
    first = api.upload_folder(repo_id=repo, folder_path=folder).oid
    assert api.upload_folder(repo_id=repo, folder_path=folder).oid == first
    assert contents(hub.snapshot_download(repo)) == contents(folder)
    assert api.verify_repo_checksums(repo).mismatches == []
    assert hub.ModelCard.load(repo).data.license == "mit"
    api.create_tag(repo, tag="v1")

    # A client that has sent these chunks before must send them again.
    api.upload_file(repo_id=repo, path_or_fileobj=noise + floats, path_in_repo="joined", parent_commit=first)
    assert Path(hub.hf_hub_download(repo, "joined")).read_bytes() == noise + floats
    api.delete_folder("deep", repo)
    api.delete_file("twin", repo)
    assert sorted(api.list_repo_files(repo)) == ["README.md", "empty", "joined", "noise"]
    assert [entry.path for entry in api.list_repo_tree(repo, "deep", revision="v1")] == ["deep/er", "deep/floats"]
    assert [(tag.name, tag.target_commit) for tag in api.list_repo_refs(repo).tags] == [("v1", first)]
    assert api.get_paths_info(repo, ["noise", "absent"])[0].lfs.size == len(noise)

    (folder / "noise").write_bytes(noise[::-1])
    hf("upload", f"{owner}/command", folder)
    hf("download", f"{owner}/command", "--local-dir", "downloaded")
    assert contents("downloaded") == contents(folder)
    assert [model.id for model in api.list_models(author=owner)] == [f"{owner}/command", repo]
    assert [model.id for model in api.list_models(search="FILES", filter="parity:unverified")] == [repo]
    assert api.whoami()["orgs"] == [{"name": owner}]
    refusals(repo, first)
    api.delete_repo(repo)
    assert not api.repo_exists(repo)


def refusals(repo, old_commit):
    with pytest.raises(errors.EntryNotFoundError):
        hub.hf_hub_download(repo, "absent")
    with pytest.raises(errors.RevisionNotFoundError):
        hub.snapshot_download(repo, revision="v9")
    with pytest.raises(errors.RepositoryNotFoundError, match="rights to the owner 'other'"):
        hub.hf_hub_download("other/model", "config.json")
    with pytest.raises(errors.RepositoryNotFoundError, match="HF_TOKEN"):
        hub.hf_hub_download(repo, "absent", token=False)
    for option, reason in (({"create_pr": True}, "pull requests"), ({"parent_commit": old_commit}, "has changed")):
        with pytest.raises(errors.HfHubHTTPError, match=reason):
            api.upload_file(repo_id=repo, path_or_fileobj=b"x", path_in_repo="x", **option)


def models(owner):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 6000, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    repo = f"{owner}/llama"

    model.push_to_hub(repo)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).push_to_hub(repo)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(repo)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(repo)("hello").input_ids == [1]
    assert api.get_safetensors_metadata(repo).parameter_count == {"F32": model.num_parameters()}


def converted(owner):
    """Upload, convert to `hf`, and load by name."""
    import transformers
    from safetensors.torch import load_file

    import blockport
    from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture
    from support.hub_models import INPUT_IDS, assert_close, build, logits_of, pretrained, write_tokenizer

    def through_the_zoo(folder, name, **options):
        with blockport.Client(os.environ["HF_ENDPOINT"], os.environ["HF_TOKEN"]) as client:
            source = client.push(folder, f"{owner}/{name}-old").revision.reference
            job = client.convert(source, f"{owner}/{name}", to="hf", verify=False, **options)
            assert client.revision(job.wait().reference).lineage.tokenizer == job.state.request["tokenizer"]
        return pretrained(f"{owner}/{name}")

    def check(model, model_type, recorded):
        assert model.config.model_type == model_type
        assert_close(logits_of(model, recorded["input_ids"]), recorded["logits"])

    api.create_repo(f"{owner}/words")
    api.upload_folder(repo_id=f"{owner}/words", folder_path=write_tokenizer(Path("words"), 96))
    llama = fixture("legacy/rope_interleaved")
    check(through_the_zoo(llama.checkpoint, "rope", tokenizer=f"{owner}/words"), "llama", load_file(llama.expected))
    assert transformers.AutoTokenizer.from_pretrained(f"{owner}/rope")("w5 w7").input_ids == [5, 7]

    jamba = build("jamba")
    jamba.save_pretrained("jamba")
    blockport.convert("jamba", "native", to="blockport")
    check(through_the_zoo(Path("native"), "jamba"), "jamba", {"input_ids": INPUT_IDS, "logits": logits_of(jamba)})

    import blockport.transformers

    check(through_the_zoo(EXAMPLE, "hybrid"), "blockport", load_file(EXAMPLE_LOGITS))


if __name__ == "__main__":
    scenarios, owner = sys.argv[1:]
    for scenario in scenarios.split(","):
        globals()[scenario](owner)
