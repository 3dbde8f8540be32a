"""Adam's moments and the step count are compared whenever both checkpoints have them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockport
from blockport.service.zoo.evidence import verdict
from support.checkpoints import EXAMPLE
from support.editing import copy, edit_metadata, edit_tensors


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = copy(EXAMPLE, tmp_path_factory.mktemp("trained") / "source")
    with edit_tensors(source) as tensors:
        for name, tensor in list(tensors.items()):
            tensors[name.replace("/weights", "/exp_avgs")] = -tensor
            tensors[name.replace("/weights", "/exp_avgs_sq")] = tensor**2
    with edit_metadata(source) as document:
        document["shards"] = ["weights", "exp_avgs", "exp_avgs_sq"]
        document["metadata"] |= {"completed_steps": 7, "optimizer": {"current_step": 7}}
    return source


def convert(source, output, to="fast-llm"):
    report = blockport.convert(source, output, to=to, keep_optimizer=True, verify=True)
    assert (report.verified, report.checks["optimizer"].identical) == (True, True)
    return output


def test_a_flipped_bit_in_a_moment_is_placed(source, tmp_path):
    name = "decoder.1.mlp.layer_2.weight/exp_avgs_sq"
    with edit_tensors(output := convert(source, tmp_path / "out")) as tensors:
        tensors[name].view(torch.uint8)[0, 0] ^= 1
    report = blockport.verify(source, output)
    check = report.checks["optimizer"]
    assert (check.status, check.first_block, check.sublayer, check.tensors) == ("failed", 1, "mlp", [name])
    assert (report.checks["logits"].status, report.verified, report.evidence) == ("passed", False, "failed")


def test_zeroed_moments_of_a_resumable_checkpoint_fail(source, tmp_path):
    path = convert(source, tmp_path / "out", "fast-llm-resume") / "rank_0.safetensors"
    shards = {name: shard.clone() for name, shard in load_file(path).items()}
    shards["exp_avgs_shard"].zero_()
    save_file(shards, path)
    assert blockport.verify(source, path.parent).checks["optimizer"].status == "failed"


def test_another_step_count_fails(source, tmp_path):
    with edit_metadata(output := convert(source, tmp_path / "out")) as document:
        document["metadata"]["optimizer"]["current_step"] = 0
    check = blockport.verify(source, output).checks["optimizer"]
    assert (check.status, check.settings) == ("failed", ["optimizer.current_step: 7 and 0"])


def test_moments_that_were_left_behind_are_not_compared(source, tmp_path):
    report = blockport.convert(source, tmp_path / "out", to="fast-llm", verify=True)
    assert (report.verified, "optimizer" in report.checks) == (True, False)


def test_wrong_moments_fail_a_revision_that_is_compared_with_its_source(source, tmp_path):
    output = convert(source, tmp_path / "out")
    assert verdict(blockport.verify(output, source), str(source)) == "passed"
    with edit_tensors(output) as tensors:
        tensors["head.final_norm.weight/exp_avgs"].zero_()
    assert verdict(blockport.verify(output, source), str(source)) == "failed"
