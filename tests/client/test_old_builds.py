"""A Python built for old systems, as conda's is, lacks some of Linux's calls and constants."""

import pytest

pytestmark = pytest.mark.transport("tcp")

OLD_BUILD = """
import fcntl, os
for module in fcntl, os:
    for name in dir(module):
        if "SEAL" in name or name.startswith(("MFD_", "RWF_", "memfd_", "pidfd_")):
            delattr(module, name)
"""


def test_its_clients_work(program, read):
    child = program('mq.Producer(transport="shm").send(T, b"").result()', first=OLD_BUILD)
    assert (child.communicate()[0], child.returncode) == ("", 0)
    assert len(read(program.topic)) == 1


def test_a_node_refuses_it(program, tmp_path):
    settings = {"listen": "127.0.0.1:0", "data_dir": str(tmp_path / "data")}
    code = f"""
        from mq.node import load_config, serve
        config = load_config(None, {settings!r})
        serve(config, sys.exit)
    """
    assert "It can run clients, but not a node" in program(code, first=OLD_BUILD).communicate()[0]
