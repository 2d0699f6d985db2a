"""Finding and reading NCCL, against the real loader and, where one is installed, a real NCCL."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.findings import Status
from preflight.core.plugins import Unavailable
from preflight.facts.nccl import NcclLibrary
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.request import Environ
from preflight.probes.nccl import nccl_conf, nccl_search, nccl_settings
from preflight.system import elf
from preflight_checks.nccl import right_library, settings_take_effect
from tests.support.running import real_nccl

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
WHEEL = "nvidia/nccl/lib/libnccl.so.2"
ASK_VERSION = "import ctypes, sys; v = ctypes.c_int(); ctypes.CDLL(sys.argv[1]).use(ctypes.byref(v)); print(v.value)"
# With no interface NCCL reads its files, and then gives up before it listens anywhere.
ASK_SETTINGS = """
import ctypes, sys
ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128))
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print([value and value.decode() or value for value in (getenv(name.encode()) for name in sys.argv[2:])])
"""
UNTIDY = b"\xef\xbb\xbfNCCL_A=1\nexport NCCL_B=1\nNCCL_C = 1\n#NCCL_D=1\n"
UNTIDY += b"NCCL_E=1\r\nNCCL_F='a=b'\nNCCL_F=2\nNCCL_G=1\nNCCL_H=1"


def build(target, source, *flags):
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", target, *flags], input=source, text=True, check=True)
    return target


def nccl(target, minor, more=""):
    source = f'char *b = "NCCL version 2.{minor}.1+cuda12.4"; int ncclGetVersion(int *v) {{ *v = 2{minor}01; }} {more}'
    return build(target, source, "-Wl,-soname,libnccl.so.2")


def torch_in(site, tags="disable", more=""):
    """A libtorch_cuda.so that is linked as the real one is."""
    flags = (
        f"-L{(site / WHEEL).parent}",
        "-l:libnccl.so.2",
        f"-Wl,--{tags}-new-dtags,-rpath,$ORIGIN/../../nvidia/nccl/lib",
    )
    source = f"int ncclGetVersion(int *); int use(int *v) {{ return ncclGetVersion(v); }} {more}"
    (site / "METADATA").write_text('Requires-Dist: nvidia-nccl-cu12 (==2.21.1) ; platform_system == "Linux"\n')
    return build(site / "torch/lib/libtorch_cuda.so", source, *flags)


def facts(site):
    packages = {"torch": Package("2.5.1", site)}
    python = PythonEnv(executable=Path(sys.executable), prefix=site, python=(3, 11), paths=(site,), packages=packages)
    return Torch(version="2.5.1", folder=site / "torch", cuda=(12, 4)), python


def load(user, env):
    return subprocess.run(
        [sys.executable, "-S", "-c", ASK_VERSION, user], env=os.environ | env, capture_output=True, text=True
    )


def code_of(library):
    return "{}{:02}{:02}\n".format(*library.version)


@pytest.fixture
def real_site(tmp_path):
    (tmp_path / WHEEL).parent.mkdir(parents=True)
    (tmp_path / WHEEL).symlink_to(real_nccl())
    torch_in(tmp_path)
    return tmp_path


@pytest.mark.parametrize("tags", ["disable", "enable"], ids=["rpath", "runpath"])
@pytest.mark.parametrize("variable", ["NOTHING", "LD_LIBRARY_PATH", "LD_PRELOAD"])
def test_the_library_is_the_one_that_the_loader_takes(tmp_path, tags, variable):
    nccl(tmp_path / WHEEL, 21)
    other = nccl(tmp_path / "system/libnccl.so.2", 18)
    user = torch_in(tmp_path, tags)
    env = {variable: str(other if variable == "LD_PRELOAD" else other.parent)}
    search = nccl_search(*facts(tmp_path), Environ(variables=env))
    assert code_of(search.library) == load(user, env).stdout
    assert search.pin == ("nvidia-nccl-cu12", "2.21.1")


@pytest.mark.parametrize(("attribute", "status"), [("", Status.FAIL), ("__attribute__((weak))", Status.WARN)])
def test_an_older_nccl_fails_only_where_the_loader_does(tmp_path, attribute, status):
    nccl(tmp_path / WHEEL, 18)
    user = torch_in(tmp_path, more=f"{attribute} int ncclCommRegister(void); int f() {{ return ncclCommRegister(); }}")
    torch, python = facts(tmp_path)
    (finding,) = right_library(nccl_search(torch, python, Environ()), torch, python, None, None)
    assert finding.status is status
    crash = "undefined symbol: ncclCommRegister"
    assert (crash in load(user, {}).stderr) == (crash in finding.cause) == (status is Status.FAIL)


@pytest.fixture
def conda(tmp_path):
    """An environment laid out as conda-forge's: torch/lib holds links into its lib, where NCCL is too."""
    prefix = tmp_path / "env"
    library = nccl(prefix / "lib/libnccl.so.2", 32)
    site = prefix / "lib/python3.13/site-packages"
    (site / "torch/lib").mkdir(parents=True)
    (site / "torch/lib/libtorch_cuda.so").symlink_to("../../../../libtorch_cuda.so")
    (prefix / "conda-meta").mkdir()
    (prefix / "conda-meta/pytorch-2.10.0-cuda129_mkl.json").write_text("{}")

    def link(torch_rpath, python_rpath):
        source = "int ncclGetVersion(int *); int use(int *v) { return ncclGetVersion(v); }"
        flags = (f"-L{library.parent}", "-l:libnccl.so.2", f"-Wl,--disable-new-dtags,-rpath,{torch_rpath}")
        build(prefix / "lib/libtorch_cuda.so", source, *flags)
        executable = build(prefix / "bin/python", "", f"-Wl,--disable-new-dtags,-rpath,{python_rpath}")
        python = PythonEnv(executable=executable, prefix=prefix, python=(3, 13), paths=(site,))
        return Torch(version="2.10.0", folder=site / "torch", cuda=(12, 9)), python

    return link


@pytest.mark.parametrize("rpaths", [("$ORIGIN/.:$ORIGIN", "/nowhere"), ("/nowhere", "$ORIGIN/../lib")])
def test_conda_forge_s_nccl_is_found(conda, rpaths):
    torch, python = conda(*rpaths)
    library = nccl_search(torch, python, Environ()).library
    assert (library.version, library.path) == ((2, 32, 1), python.prefix / "lib/libnccl.so.2")


def test_conda_s_missing_nccl_is_mended_by_conda(conda, monkeypatch):
    torch, python = conda("$ORIGIN", "$ORIGIN/../lib")
    monkeypatch.setattr(elf, "locate", lambda *_: iter(()))  # this machine may have an NCCL of its own
    (finding,) = right_library(nccl_search(torch, python, Environ()), torch, python, None, None)
    assert finding.status is Status.FAIL and finding.fix.split()[:2] == ["conda", "install"]


def test_a_real_nccl_tells_the_same_version(real_site):
    theirs = load(real_site / "torch/lib/libtorch_cuda.so", {}).stdout
    assert code_of(nccl_search(*facts(real_site), Environ()).library) == theirs


def read_settings(env, version=(2, 27, 5)):
    environ = Environ(variables=env)
    return nccl_settings(environ, None, nccl_conf(environ, NcclLibrary(version=version)), None)


def test_a_real_nccl_reads_the_same_settings(tmp_path, real_site):
    (tmp_path / "conf").write_bytes(UNTIDY)
    env = {"NCCL_CONF_FILE": str(tmp_path / "conf"), "NCCL_G": "2", "NCCL_SOCKET_IFNAME": "=none"}
    names = [f"NCCL_{letter}" for letter in "ABCDEFGH"]
    ours = read_settings(env, nccl_search(*facts(real_site), Environ()).library.version)
    theirs = subprocess.check_output(
        [sys.executable, "-S", "-c", ASK_SETTINGS, real_site / WHEEL, *names], env=os.environ | env
    )
    assert theirs.decode().splitlines()[-1] == str([ours.values.get(name) for name in names])


def test_the_fix_makes_ignored_settings_count(tmp_path):
    (tmp_path / "my conf").write_bytes(UNTIDY)
    env = {"NCCL_CONF_FILE": str(tmp_path / "my conf")}
    (finding,) = settings_take_effect(read_settings(env), None, None)
    subprocess.run(finding.fix, shell=True, check=True)
    assert settings_take_effect(read_settings(env), None, None) == []
    assert [read_settings(env).values.get(f"NCCL_{letter}") for letter in "ABCD"] == ["1", "1", "1", None]


@pytest.mark.parametrize("before", range(elf.CHUNK - 40, elf.CHUNK + 8, 8))
def test_a_constant_is_found_once_across_chunks(tmp_path, before):
    source = f'const struct {{ char a[{before}], b[32]; }} data = {{"", "the NCCL version here"}};'
    assert list(elf.constants(build(tmp_path / "a.so", source), b"NCCL version")) == ["the NCCL version here"]


@pytest.fixture(scope="module")
def sound_library(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    nccl(site / WHEEL, 21)
    return torch_in(site)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    changes=st.dictionaries(st.integers(-2000, 64), st.sampled_from([0, 1, 127, 255]), max_size=40),
    cut=st.integers(0, 9),
)
def test_a_damaged_library_is_only_unavailable(sound_library, changes, cut):
    data = bytearray(sound_library.read_bytes())
    for place, byte in changes.items():
        data[place] = byte
    damaged = sound_library.with_name("damaged.so")
    damaged.write_bytes(data if cut else data[: len(data) // 2])
    with contextlib.suppress(Unavailable):
        assert len(elf.links(damaged)) == 3
        assert all("nccl" in text for text in elf.constants(damaged, b"nccl"))
        assert all(name.startswith("nccl") for name in elf.symbols(damaged, "nccl", defined=False))
