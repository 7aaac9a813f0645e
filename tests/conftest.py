import logging
import os

import pytest

from tests.helpers import write_folder
from tests.ray_cluster import started

# Before any test imports JAX.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Whichever test runs first would otherwise be told that kernels are being compiled.
logging.getLogger("anyloader.kernels").setLevel(logging.ERROR)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["ANYLOADER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """An image folder of 42 small JPEGs of many sizes, in 3 classes."""
    return write_folder(tmp_path_factory.mktemp("images") / "all", ["ant", "bee", "cat"], 14)


@pytest.fixture(scope="session")
def ray_cluster(private_cache):
    """Two Ray nodes with a CPU each, to which this process is connected. See ray_cluster.py."""
    with started() as cluster:
        yield cluster
