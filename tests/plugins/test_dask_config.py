import json
import socket
import ssl
import subprocess
import sys

import pytest

import hwrt
from hwrt_dask.options import DaskOptions
from support.clusters import LOOPBACK


@pytest.fixture
def dask_config():
    """Were `distributed` first imported within a `set`, its defaults would go when that ends."""
    import dask
    import distributed  # noqa: F401

    return dask.config


WATCHED = """
import json, sys, anyio, hwrt

contacts, kinds = [], ("socket.connect", "socket.get")
sys.addaudithook(lambda event, args: event.startswith(kinds) and contacts.append(event))

async def main():
    async with hwrt.Runtime() as rt:
        await rt.run(hwrt.bricks.Relu(), [1.0])
        return {row.id: row.reason for row in rt.inventory()}["dask"]

print(json.dumps([anyio.run(main), contacts, "distributed" in sys.modules]))
"""


@pytest.fixture
def deaf_address():
    """A port of our own that takes no connection."""
    with socket.socket() as held:
        held.bind((LOOPBACK, 0))
        yield f"tcp://{LOOPBACK}:{held.getsockname()[1]}"


@pytest.mark.slow
def test_without_an_address_nothing_is_contacted_even_if_dask_has_one(monkeypatch, deaf_address):
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", deaf_address)
    reason, contacts, imported = json.loads(subprocess.check_output([sys.executable, "-c", WATCHED]))
    assert "backends.dask.address" in reason
    assert (contacts, imported) == ([], False)


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"address": LOOPBACK}, "tcp://HOST:PORT"),
        ({"address": f"http://{LOOPBACK}:1"}, "tcp://HOST:PORT"),
        ({"address": f"{LOOPBACK}:port"}, "backends.dask.address"),
        ({"address": f"tls://{LOOPBACK}:1"}, "needs tls.ca_file"),
        (
            {"address": f"{LOOPBACK}:1", "tls": {"ca_file": __file__, "cert_file": __file__}},
            "would not use it",
        ),
        ({"tls": {"ca_file": "absent.pem", "cert_file": __file__}}, "backends.dask.tls.ca_file"),
        ({"adress": ""}, "nearest is 'address'"),
    ],
)
async def test_a_bad_section_is_refused(section, complaint):
    with pytest.raises(hwrt.ConfigError, match=complaint):
        async with hwrt.Runtime(hwrt.Config(backends={"dask": section})):
            pass


def test_certificates_are_found_beside_the_config_file(tmp_path):
    text = "[backends.dask.tls]\nca_file = 'hwrt.toml'\ncert_file = './hwrt.toml'"
    (tmp_path / "hwrt.toml").write_text(text)
    tls = DaskOptions.parse(hwrt.Config.load(tmp_path / "hwrt.toml").backends["dask"]).tls
    assert tls.ca_file == tls.cert_file == tmp_path / "hwrt.toml"


@pytest.mark.slow
async def test_a_cluster_that_is_not_there_is_left_out_with_the_reason(deaf_address):
    config = hwrt.Config(backends={"dask": {"address": deaf_address, "connect_timeout": 0.2}})
    async with hwrt.Runtime(config) as rt:
        assert (await rt.run(hwrt.bricks.Relu(), [1.0])).output == [1]
        with pytest.raises(hwrt.DeviceUnavailableError, match=f"{deaf_address} cannot be reached"):
            await rt.run(hwrt.bricks.Relu(), [1.0], device="dask")


@pytest.mark.slow
async def test_a_port_that_is_not_a_schedulers_is_left_out_with_the_reason():
    """As a dashboard's is: it takes the connection, and waits for a request."""
    with socket.create_server((LOOPBACK, 0)) as mute:
        address = f"tcp://{LOOPBACK}:{mute.getsockname()[1]}"
        section = {"address": address, "connect_timeout": 0.2, "silence_timeout": 0.2}
        async with hwrt.Runtime(hwrt.Config(backends={"dask": section}, plugins={"timeout": 120})) as rt:
            with pytest.raises(hwrt.DeviceUnavailableError, match="no answer came in time"):
                rt.device("dask")


@pytest.mark.slow
async def test_dasks_own_demand_for_encryption_keeps_the_runtime_from_a_plain_cluster(dask_config):
    with (
        socket.create_server((LOOPBACK, 0)) as plain,
        dask_config.set({"distributed.comm.require-encryption": True}),
    ):
        section = {"address": f"tcp://{LOOPBACK}:{plain.getsockname()[1]}", "connect_timeout": 1}
        async with hwrt.Runtime(hwrt.Config(backends={"dask": section}, plugins={"timeout": 120})) as rt:
            with pytest.raises(hwrt.DeviceUnavailableError, match="encryption required by Dask"):
                rt.device("dask")
        plain.setblocking(False)
        with pytest.raises(BlockingIOError):
            plain.accept()


def load_security(info):
    return {"tls_ca_file": f"for {info['address']}", "require_encryption": False}


@pytest.mark.slow
def test_dasks_own_certificates_and_scheme_are_used_if_the_section_has_none(dask_config):
    from hwrt_dask.cluster import _security

    tls = {
        "tls.ca-file": "ca.pem",
        "tls.client.cert": "me.pem",
        "tls.min-version": 1.3,
        "default-scheme": "tls",
    }
    with dask_config.set({f"distributed.comm.{key}": value for key, value in tls.items()}):
        options = DaskOptions.parse({"address": f"{LOOPBACK}:1"})
        found = _security(options)
    assert (found.require_encryption, found.tls_client_cert) == (True, "me.pem")
    assert found.tls_min_version == ssl.TLSVersion.TLSv1_3
    with dask_config.set({"distributed.client.security-loader": f"{__name__}.load_security"}):
        found = _security(DaskOptions.parse({"address": options.address}))
    assert (found.require_encryption, found.tls_ca_file) == (True, f"for tls://{LOOPBACK}:1")
