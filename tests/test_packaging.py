"""The built distributions, as a user gets them."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest

from tests.support import pools
from tests.support.checkpoints import prompt
from vllm_kvpool.pool.network import LOOPBACK, free_ports
from vllm_kvpool.pool.server.master import Master

ROOT = Path(__file__).parents[1]
NOBODY = 65534
AS_A_USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def uv(*arguments):
    """The one that `make setup` put beside this environment."""
    command = [Path(sys.prefix).with_name(".venv-uv") / "bin/uv", "--quiet", *arguments]
    subprocess.run(command, check=True, umask=0o022, cwd="/")


def python_for_the_user():
    """Root's own may lie in its home, which others cannot enter."""
    probe = "import sys; sys.exit(sys.version_info < (3, 12))"
    for python in (os.path.realpath(sys.executable), "/usr/local/bin/python3", "/usr/bin/python3"):
        with suppress(OSError):
            if subprocess.call([python, "-I", "-c", probe], **AS_A_USER) == 0:
                return python
    pytest.fail("no Python 3.12 or later that another user can run")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel made from it."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", f"--python={sys.executable}", f"--out-dir={folder}", ROOT)
    return folder


@pytest.fixture
def host():
    """Not under pytest's directory, which is closed to other users."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o1777)
    yield folder
    pools.stop_all(folder)
    shutil.rmtree(folder)


def test_the_distributions_hold_the_package_and_no_junk(dist):
    sources = {str(file.relative_to(ROOT)) for file in ROOT.glob("vllm_kvpool/**/*.py")}
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        names = set(wheel.namelist())
    described = {name for name in names if ".dist-info/" in name}
    assert names - described == sources | {"vllm_kvpool/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in described)
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        tops = {Path(name).parts[1] for name in sdist.getnames()}
        assert not [name for name in sdist.getnames() if "__pycache__" in name]
    assert {top for top in tops if top.startswith(".") or top.endswith(".lock")} == {".gitignore"}


def test_an_engine_hits_through_a_storage_host_with_only_the_wheel(dist, host, make_rig):
    # A cluster runs one release of Mooncake.
    (name,) = set(metadata.packages_distributions()["mooncake"])
    mooncake = f"{name}=={metadata.version(name)}"
    uv("venv", f"--python={python_for_the_user()}", host / "venv")
    uv("pip", "install", f"--python={host / 'venv'}", *dist.glob("*.whl"), mooncake)
    packages = {each.name for each in host.glob("venv/lib/*/site-packages/*")}
    assert "vllm_kvpool" in packages and packages.isdisjoint({"vllm", "torch"})

    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [host / "venv/bin/kvpool", "serve", "--detach", f"--listen={address}"]
    environment = {"KVPOOL_DIR": str(host / "pool"), "PATH": os.defpath}
    subprocess.run(
        [*command, "--pool-size=64mb"], env=environment, cwd=host, check=True, **AS_A_USER
    )
    (server,) = pools.servers(host)
    assert server.uids().effective != 0

    options = {"master_server_address": address, "pool_size": 0}
    make_rig(**options).run(prompt(257))
    assert make_rig(**options).run(prompt(257)).computed == 1


def test_a_master_of_another_release_is_named_as_the_cause(tmp_path, monkeypatch, request):
    (ours,) = set(metadata.packages_distributions()["mooncake"])
    other = "cuda13==0.3.14" if metadata.version(ours) == "0.3.15" else "non-cuda==0.3.15"
    options = [f"--python={sys.executable}", f"--target={tmp_path / 'other'}", "--no-deps"]
    uv("pip", "install", *options, f"mooncake-transfer-engine-{other}")
    with monkeypatch.context() as for_the_master:
        for_the_master.setenv("PYTHONPATH", str(tmp_path / "other"))
        master = Master((LOOPBACK, free_ports(1)[0]), is_fenced=False)
    request.addfinalizer(master.close)
    cluster = "--master-server-address={}:{}".format(*master.address)
    for arguments in (["serve", "--pool-size=0"], ["serve", "--pool-size=64mb"], ["doctor"]):
        result = pools.run_kvpool(*arguments, cluster)
        assert result.returncode == 1
        assert "the same release of Mooncake" in result.stdout + result.stderr
