"""The command line, as a real process."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import blockport
from blockport.cli.render.inspection import render_inspection
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, ROOT, fixture
from support.editing import assert_recorded, copy, edit_tensors, perturbed

# Runs the command as if these packages were not installed.
WITHOUT = "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split())); import blockport.__main__"


def run(*arguments, status=0, without=""):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT, without, *map(str, arguments)], capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return done


def test_help_loads_nothing_heavy():
    shown = run("--help", without="torch numpy pydantic fastapi dbos sqlalchemy yaml httpx").stdout
    assert all(name in shown for name in ("inspect", "convert", "verify", "migrate-config", "batch", "init", "serve"))
    assert run("--version").stdout == f"blockport {blockport.__version__}\n"


@pytest.mark.slow
def test_converting_needs_no_torch_and_what_does_says_how_to_get_it(tmp_path):
    without = "torch transformers"
    assert "mamba_2, attention, mamba_2" in run("inspect", EXAMPLE, without=without).stdout
    run("init", ROOT / "examples" / "tiny-shared-hybrid.yaml", tmp_path / "fresh", "--seed", 3, without=without)
    done = run("convert", EXAMPLE, tmp_path / "out", "--to", "blockport", without=without)
    assert "unverified" in done.stdout
    assert_recorded(tmp_path / "out", EXAMPLE_LOGITS)
    assert "identical" in run("verify", EXAMPLE, tmp_path / "out", without=without).stdout
    assert (
        "identical" in run("convert", EXAMPLE, tmp_path / "a", "--to", "fast-llm", "--verify", without=without).stdout
    )
    for command in (
        ["verify", EXAMPLE, tmp_path / "out", "--full-run"],
        ["convert", EXAMPLE, tmp_path / "b", "--to", "fast-llm", "--verify", "--dtype", "float16"],
    ):
        assert "pip install '.[torch]'" in run(*command, without=without, status=2).stderr
    assert not (tmp_path / "b").exists()


def test_json_is_alone_on_standard_output(tmp_path):
    report = json.loads(run("convert", EXAMPLE, tmp_path / "out", "--to", "fast-llm", "--verify", "--json").stdout)
    assert {name: check["status"] for name, check in report["checks"].items() if name != "kernels"} == {
        "tensors": "passed",
        "logits": "passed",
        "independent": "skipped",
    }
    assert json.loads(run("inspect", tmp_path / "out", "--json").stdout)["era"] == "0.4"


def test_a_dry_run_prints_every_change_and_move(tmp_path):
    shown = run(
        "convert", fixture("legacy/jul_m2").checkpoint, tmp_path / "out", "--to", "fast-llm", "--dry-run"
    ).stdout
    assert "- ssm.conv_kernel_dimension: 3\n  + decoder.blocks.mamba_2.mixer.convolution_layer.kernel_size: 3" in shown
    assert ["decoder.0.mixer.dt_proj.bias", "<-", "layers.1.mixer.dt_proj_bias"] in map(str.split, shown.splitlines())
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_difference_exits_with_1(tmp_path):
    with edit_tensors(copy(EXAMPLE, tmp_path / "other")) as tensors:
        tensors["layers.2.mlp.layer_2.weight/weights"] *= 2
    check = json.loads(run("verify", EXAMPLE, tmp_path / "other", "--json", status=1).stdout)["checks"]["logits"]
    assert (check["status"], check["first_block"]) == ("failed", 1)


def test_a_refusal_exits_with_2_and_one_message(tmp_path):
    os.truncate(copy(EXAMPLE, tmp_path / "[red]source") / "model_0.safetensors", 99_999)
    done = run("convert", tmp_path / "[red]source", tmp_path / "out", "--to", "fast-llm", "--json", status=2)
    assert done.stdout == ""
    file = tmp_path / "[red]source" / "model_0.safetensors"
    assert done.stderr == (
        f"error: {file}: expected 141,744 bytes, found 99,999; it is truncated. "
        "Copy or download it again from where the checkpoint was saved.\n"
    )
    assert "--to" in run("convert", EXAMPLE, tmp_path / "out", status=2).stderr


def test_a_terminal_gets_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "blockport", "convert", EXAMPLE, tmp_path / "out", "--to", "fast-llm"]
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "Writing" in shown
    assert " kB of " in shown
    assert "00:00" in shown


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interruption_leaves_nothing(number, tmp_path):
    config = {"hidden_size": 4096, "embeddings": {"vocab_size": 50_000}, "blocks": {"a": {"mlp": {}}}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "blockport", "init", tmp_path / "config.yaml", tmp_path / "out" / "model"]
    restore = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731 - a background shell job ignores SIGINT
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        while process.poll() is None and not any(tmp_path.glob("out/.*/new/*.safetensors")):
            pass
        process.send_signal(number)
        assert (process.communicate()[1].strip(), process.returncode) == ("Interrupted.", 128 + number)
    assert os.listdir(tmp_path) == ["config.yaml"]


def test_migrate_config_prints_the_config_and_explains_beside_it(tmp_path):
    source = ROOT / "examples" / "legacy-training.yaml"
    done = run("migrate-config", source, "--to", "fast-llm")
    assert yaml.safe_load(done.stdout)["model"]["distributed"] == {"compute_dtype": "bf16"}
    assert "+ model.distributed.compute_dtype: bf16" in done.stderr
    assert "batch.sequence_length" in done.stderr
    assert run("migrate-config", source, "--to", "fast-llm", "-o", tmp_path / "new.yaml").stdout == done.stderr
    assert (tmp_path / "new.yaml").read_text() == done.stdout


def test_a_strict_migration_exits_with_1_until_nothing_is_left_to_do():
    command = ["migrate-config", ROOT / "examples" / "legacy-training.yaml", "--to", "fast-llm", "--strict"]
    assert "--gpus" in run(*command, status=1).stderr
    assert "4,096 tokens per step" in run(*command, "--gpus", 2).stderr


def test_a_batch_ends_with_a_table_and_exits_with_1_if_anything_failed(tmp_path):
    copy(EXAMPLE, tmp_path / "root" / "good")
    copy(fixture("legacy/hybrid_m").checkpoint, tmp_path / "root" / "bad")
    command = ["batch", tmp_path / "root", tmp_path / "out", "--to", "fast-llm", "--code-date", "good=2025-09-17"]
    shown = run(*command, status=1).stdout
    assert [line.split()[:2] for line in shown.splitlines()[1:3]] == [["bad", "failed"], ["good", "converted"]]
    assert "1 unchanged" in run(*command, "--exclude", "bad").stdout


def test_a_batch_shows_what_it_replaces_and_what_it_cannot_read_and_exits_with_0(tmp_path):
    copy(EXAMPLE, tmp_path / "root" / "good")
    (tmp_path / "root" / "model.gguf").write_bytes(b"GGUF")
    blockport.batch(tmp_path / "root", tmp_path / "out", to="fast-llm", jobs=1)
    lines = run("batch", tmp_path / "root", tmp_path / "out", "--to", "blockport").stdout.splitlines()
    assert lines[1].split()[:2] == [".", "unreadable"]
    assert lines[2].endswith(f"replaced the fast-llm output of {tmp_path / 'root' / 'good'}")
    assert lines[-1].endswith("Unreadable folders get no output, so keep them.")


def test_inspect_says_that_an_hf_output_of_no_stock_type_needs_blockport():
    (row,) = [line for line in run("inspect", EXAMPLE).stdout.splitlines() if line.split()[:2] == ["hf", "fits"]]
    assert "its users will need blockport" in row


def test_inspect_gives_one_reason_for_each_refusal():
    report = blockport.inspect(ROOT / "tests" / "frozen" / "native-1-gates-and-latent-attention" / "checkpoint")
    first, *others = report.targets["fast-llm-0.2-split"].obstacles
    shown = render_inspection(report)
    assert f"{first}; and {len(others)} more" in shown
    assert "hf:llama" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("version", [5, 4])
def test_generate_streams_the_models_greedy_text(version, with_transformers, tmp_path):
    """Bytes as tokens, so that characters span several of them."""
    environment = with_transformers(version)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 256}, "blocks": {"a": {"mixer": {"type": "mamba"}}}}
    source = perturbed(config, tmp_path / "model")
    assert "--tokenizer" in run("generate", source, "Hé", status=2).stderr

    tokenizer.save(str(source / "tokenizer.json"))
    prompt = tokenizer.encode("Hé").ids
    expected = tokenizer.decode(prompt + blockport.load(source).generate([prompt], max_new_tokens=40)[0])
    command = [sys.executable, "-m", "blockport", "generate", source, "Hé", "--max-new-tokens", "40"]
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stdout.decode() == expected + "\n"
