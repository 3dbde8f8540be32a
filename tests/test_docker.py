"""What can be shown of the images and the compose file without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.checkpoints import EXAMPLE, ROOT
from support.service.backing import compose_config, free_port, wait_for

SECRETS = {"BLOCKPORT_DATABASE_PASSWORD": "one-secret", "BLOCKPORT_S3_SECRET_ACCESS_KEY": "another-secret"}


def stages():
    """The instructions of each, by its name."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            stage = found[rest.split()[-1]] = []
        if word and not word.startswith("#"):
            stage.append((word, rest))
    return found


def copy_context(destination):
    """The .dockerignore leaves everything out, and then names what comes in."""
    first, *rules = (line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#"))
    assert (first, [rule for rule in rules if not rule.startswith("!")]) == ("*", ["**/__pycache__"])
    for path in (path for rule in rules if rule.startswith("!") for path in ROOT.glob(rule[1:])):
        (target := destination / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, target)


def test_the_compose_file_is_valid_and_starts_in_order():
    done = compose_config("--profile", "gpu", **SECRETS, BLOCKPORT_CONCURRENT_JOBS="7")
    assert (done.returncode, done.stderr) == (0, "")
    config = json.loads(done.stdout)
    services = config["services"]

    for name, target in {"api": "cpu", "worker": "cpu", "gpu-worker": "cuda"}.items():
        assert services[name]["build"]["target"] == target
        assert services[name]["environment"]["BLOCKPORT_CONCURRENT_JOBS"] == "7"
        for other in ("postgres", "store"):
            assert services[name]["depends_on"][other]["condition"] == "service_healthy"
            assert services[other]["healthcheck"]["test"]
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert {volume["source"] for service in services.values() for volume in service["volumes"]} == config[
        "volumes"
    ].keys()
    assert "gpu-worker" not in json.loads(compose_config(**SECRETS).stdout)["services"]


@pytest.mark.parametrize("absent", SECRETS)
def test_the_compose_file_has_no_secret_of_its_own(absent):
    done = compose_config(**{name: value for name, value in SECRETS.items() if name != absent})
    assert (done.returncode != 0, absent in done.stderr) == (True, True)


def test_both_images_run_alike_and_not_as_root():
    cpu, cuda = (
        [each for each in stages()[name] if each[0] not in ("FROM", "RUN", "COPY")] for name in ("cpu", "cuda")
    )
    assert cpu == cuda
    assert int(dict(cpu)["USER"]) > 0
    assert list(stages())[-1] == "cpu"


def test_the_pins_are_within_what_the_gpu_extra_asks_for():
    from packaging.requirements import Requirement

    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["gpu"]
    assert {each.name for each in map(Requirement, extra) if pins[each.name] in each.specifier} == pins.keys()


@pytest.mark.slow
def test_the_cuda_images_steps_give_a_working_server(provided, tmp_path):
    """They run without Debian's packages and the CUDA extensions. `make test-image` builds the CPU image for real."""
    provided("BLOCKPORT_DOWNLOADS", "to 1 to install the image's packages afresh")
    context, work, home = (tmp_path / name for name in ("context", "source", "home"))
    for folder in (context, work, home):
        folder.mkdir()
    copy_context(context)
    # Of this environment only pip's own settings come along, and the interpreter that the venv was made from.
    environment = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
    environment |= {"HOME": str(home), "PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"}
    for package in ("MAMBA", "CAUSAL_CONV1D"):
        environment |= {f"{package}_SKIP_CUDA_BUILD": "TRUE", f"{package}_FORCE_BUILD": "TRUE"}

    def follow(stage, words):
        for word, rest in stages()[stage]:
            rest = rest.replace("/opt/blockport", str(tmp_path / "venv")).replace("=/data", f"={tmp_path}/data")
            if word not in words or rest.startswith("apt-get"):
                continue
            if word == "ENV":
                environment.update(
                    each.split("=", 1) for each in shlex.split(rest.replace("$PATH", environment["PATH"]))
                )
            elif word == "COPY" and rest.startswith(". "):
                shutil.copytree(context, work, dirs_exist_ok=True)
            elif word == "COPY":
                shutil.copy(context / rest.split()[0], work)
            else:
                done = subprocess.run(["sh", "-c", rest], cwd=work, env=environment, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

    follow("cuda-build", ("ENV", "COPY", "RUN"))
    shutil.rmtree(work)
    follow("cuda", ("ENV",))
    environment |= {"BLOCKPORT_HOST": "127.0.0.1", "BLOCKPORT_PORT": str(free_port())}
    final = dict(stages()["cuda"])
    entry, check = json.loads(final["ENTRYPOINT"]), json.loads(final["HEALTHCHECK"].partition("CMD")[2])

    def run(*command):
        return subprocess.run(command, cwd=home, env=environment, capture_output=True).returncode

    assert Path(shutil.which(entry[0], path=environment["PATH"])).is_relative_to(tmp_path)
    assert run(*check) == 1
    assert run(*entry, "convert", EXAMPLE, "out", "--to", "fast-llm", "--verify") == 0
    with subprocess.Popen([*entry, *json.loads(final["CMD"])], cwd=home, env=environment) as server:
        try:
            wait_for(lambda: server.poll() is not None or run(*check) == 0)
        finally:
            server.terminate()
    assert server.returncode == 0
    shutil.rmtree(tmp_path / "venv")
