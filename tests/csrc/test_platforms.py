"""Compiles the core for the platforms that CI cannot run, with Zig's Clang and system headers."""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
from core_builds import ROOT, run

TARGETS = ["aarch64-linux-gnu.2.28", "aarch64-macos.14.0", "x86_64-macos.14.0"]

CMAKE = (ROOT / "CMakeLists.txt").read_text()
WARNINGS = re.search(r"add_compile_options\((-Wall.*)\)", CMAKE)[1].split()
# Zig reads -march as the name of a processor.
KERNELS = {
    name: options.replace("-march=armv8-a", "-mcpu=baseline").split()
    for name, options in re.findall(r"add_kernels\((\w+) (.*)\)", CMAKE)
}
SOURCES = sorted(path for path in ROOT.glob("csrc/**/*.cpp") if path.stem not in KERNELS)
BINDINGS = [path for path in SOURCES if path.parent.name == "python"]
CORE = [path for path in SOURCES if path not in BINDINGS]
WITH_BRANCHES = [path for path in CORE if "\n#if" in path.read_text()]


class Build:
    def __init__(self, target):
        self.target = target
        self.folder = ROOT / "build" / target  # Zig's cache goes by path
        self.folder.mkdir(parents=True, exist_ok=True)
        self.kernel_names = ["neon"] if target.startswith("aarch64") else ["avx2", "avx512"]

    def zig(self, *arguments):
        run(sys.executable, "-m", "ziglang", "c++", "-target", self.target, *arguments)

    def compile(self, name, sources, *options):
        """As one unit, since most of the time goes on standard headers."""
        unit, result = self.folder / f"{name}.cpp", self.folder / f"{name}.o"
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        common = "-std=c++20", "-O0", "-g0", "-fno-sanitize=undefined", "-fPIC"
        common += *WARNINGS, "-Werror", "-I", ROOT / "csrc"
        self.zig(*common, *options, "-c", unit, "-o", result)
        return result

    def compile_with_kernels(self, name, sources):
        """The kernels' options then apply to all, which does no harm to code that never runs."""
        kernels = [ROOT / f"csrc/kernels/{kernel}.cpp" for kernel in self.kernel_names]
        options = [option for kernel in self.kernel_names for option in KERNELS[kernel]]
        return self.compile(name, sources + kernels, *options)

    def kernels(self):
        return [
            self.compile(name, [ROOT / f"csrc/kernels/{name}.cpp"], *KERNELS[name])
            for name in self.kernel_names
        ]

    def python_headers(self):
        """This Python's. Its sizes of types hold on every target."""
        include = Path(sysconfig.get_path("include"))
        copy = shutil.copytree(include, self.folder / "include", dirs_exist_ok=True)
        # Debian's pyconfig.h only picks the real one, by the target.
        multiarch = sysconfig.get_config_var("MULTIARCH")
        for config in include.parent.glob(f"{multiarch}/{include.name}/pyconfig.h"):
            shutil.copy(config, copy)
        return "-isystem", copy, "-isystem", pybind11.get_include()


def platform_of(path):
    """From the start of an ELF or Mach-O file."""
    head = path.read_bytes()[:20]
    if head[:4] == b"\x7fELF":
        return {183: "aarch64", 62: "x86_64"}[head[18]] + "-linux"
    assert head[:4] == b"\xcf\xfa\xed\xfe"
    return {12: "aarch64", 7: "x86_64"}[head[4]] + "-macos"


@pytest.fixture(autouse=True)
def zig_cache(monkeypatch):
    for scope in "GLOBAL", "LOCAL":
        monkeypatch.setenv(f"ZIG_{scope}_CACHE_DIR", str(ROOT / "build" / "zig"))


@pytest.mark.parametrize("target", TARGETS)
def test_the_core_compiles(target):
    """All of it for one target, and for the others what depends on the platform."""
    build = Build(target)
    if target.startswith("aarch64-macos"):
        result = build.compile("core", CORE)
    else:
        result = build.compile_with_kernels("branches", WITH_BRANCHES)
    assert target.startswith(platform_of(result))


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_the_extension_links(target, tmp_path):
    """Long, as Zig first builds the target's C++ library."""
    build, library = Build(target), tmp_path / "_core.so"
    on_mac = "macos" in target
    core = [build.compile("core", CORE), *build.kernels()]
    # Alone first: the extension must leave Python's symbols open, and so could leave any other.
    build.zig("-shared", *core, *([] if on_mac else ["-Wl,-z,defs"]), "-o", library)
    bindings = build.compile("bindings", BINDINGS, *build.python_headers())
    open_symbols = ["-undefined", "dynamic_lookup"] if on_mac else []
    build.zig("-shared", bindings, *core, *open_symbols, "-o", library)
    assert target.startswith(platform_of(library))
    assert b"PyInit__core" in library.read_bytes()
