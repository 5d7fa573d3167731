"""Installed outside the checkout, from a wheel, an sdist and a git URL, the package trains."""

import os
import site
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
from harness.programs import ROOT, succeed, train_user_app

# The builds use this environment's tools, so that nothing is downloaded.
TOOLS = {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, whether or not it is committed, or has a .git at all."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in [
        ["init"],
        [f"--work-tree={ROOT}", "add", "--all"],
        ["commit", "--message=Snapshot"],
        ["reset", "--hard"],
    ]:
        succeed(*git, *arguments, cwd=folder, env={"GIT_CONFIG_GLOBAL": os.devnull})
    return folder


def build(source, folder, *options):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    succeed(*command, *options, cwd=folder, env=TOOLS)


def wheel(repository, folder):
    """From the checkout, where `make` has compiled it already."""
    build(ROOT, folder, "--wheel", "-Cbuild-dir=build/extension")
    (built,) = folder.glob("*.whl")
    return built


def sdist(repository, folder):
    build(repository, folder, "--sdist")
    (built,) = folder.glob("*.tar.gz")
    return built


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


COMPILED_AFRESH = [pytest.param(source, marks=pytest.mark.long) for source in (sdist, git_url)]


@pytest.fixture(scope="module", params=[wheel, *COMPILED_AFRESH])
def installed(request, repository, tmp_path_factory):
    """A new environment's interpreter, and the package's folder in it."""
    folder = tmp_path_factory.mktemp(request.param.__name__)
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    (packages,) = folder.glob("venv/lib/*/site-packages")
    # This lends torch and the rest, but not the editable install: Python reads no .pth file in
    # a folder that a .pth file adds.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    source = request.param(repository, folder)
    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    succeed(*pip, "install", *offline, "--ignore-installed", source, cwd=folder, env=TOOLS)
    return python, packages / "lightning_ringstrategy"


def configs(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.yaml")}


def test_it_ships_types_and_configs(installed, repository):
    _, package = installed
    assert (package / "py.typed").is_file()
    assert (package / "_core.pyi").is_file()
    assert not (package / "conf").is_symlink()
    assert Path("strategy/ring.yaml") in configs(package / "conf")
    assert configs(package / "conf") == configs(repository / "conf")


def test_the_sdist_holds_all_that_a_build_reads(repository, tmp_path):
    with tarfile.open(sdist(repository, tmp_path)) as archive:
        shipped = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    patterns = "CMakeLists.txt", "README.md", "csrc/**/*.*", "conf/**/*.yaml", "light*/**/*.py"
    needed = {path.relative_to(repository) for each in patterns for path in repository.glob(each)}
    assert Path("csrc/python/bindings.cpp") in needed
    assert needed <= shipped


def test_it_trains_a_users_hydra_app(installed, tmp_path):
    python, package = installed
    overrides = ["strategy/transport=tcp", "strategy.topology=bidirectional"]
    for report in train_user_app(tmp_path, *overrides, python=python):
        assert report["weight"] == 4
        assert report["backend"] == "ring"
        assert report["links"] == ["tcp", "bidirectional"]
        modules = report["modules"]
        assert {"lightning_ringstrategy._core", "lightning_ringstrategy.conf"} <= modules.keys()
        assert [file for file in modules.values() if not Path(file).is_relative_to(package)] == []
