import os

import pytest

from mq.machine.cpu_list import format_cpus, parse_cpus
from mq.machine.files import SystemFiles
from mq.machine.survey import survey
from mq.protocol.errors import InvalidConfig
from tests.machine.trees import Tree


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path, sockets=2, cores=2)


@pytest.fixture
def wired(tree):
    """A slow card for management, and a VLAN on a bond of three for data."""
    tree.card("eno1", speed=1000)
    tree.card("ens1", node=0)
    tree.card("ens2", node=1)
    tree.card("ens3", state="down")
    tree.stack("bond0", "ens1", "ens2", "ens3", active="ens2")
    tree.stack("bond0.7", "bond0")
    tree.route("ens3", metric=200)
    tree.route("eno1", metric=100)
    tree.route("eno1", "10.0.0.0/8")
    tree.route("bond0.7", "10.7.0.0/16")
    tree.write("proc/net/if_inet6", "20010db8000000000000000000000005 05 40 00 80  bond0.7")
    return tree


def test_cpu_lists_are_written_as_they_are_read():
    for text in ("0", "0-1", "0,2,4", "0-3,8,10-127"):
        assert format_cpus(parse_cpus(text)) == text


def test_this_machine_is_read_within_the_affinity_mask():
    machine = survey(SystemFiles())
    assert machine.allowed == os.sched_getaffinity(0) <= machine.topology.online


@pytest.mark.parametrize(
    "settings",
    [
        {"listen": "10.7.0.5"},
        {"listen": "0.0.0.0", "advertise": "10.7.0.5"},
        {"listen": "[2001:db8::5]"},
        {"advertise": "10.1.0.5", "nic": "bond0"},
    ],
)
def test_the_cards_under_the_nodes_address_are_found_with_the_active_one_first(wired, settings):
    network = wired.survey(**settings, insecure=True).network
    assert [card.name for card in network.cards] == ["ens2", "ens1"]
    assert network.numa_node == 1
    assert [card.name for card in network.other_cards] == ["eno1"]


def test_with_no_address_to_go_by_the_best_default_route_decides(wired):
    assert wired.survey(advertise="mq1.test").network.interface == "eno1"


def test_with_no_route_the_fastest_card_is_taken_and_a_misspelt_one_is_named(tree):
    assert tree.survey().network.interface is None
    tree.card("eno1", speed=1000)
    tree.card("ens1")
    assert tree.survey().network.interface == "ens1"
    with pytest.raises(InvalidConfig, match=r"no interface 'ens11'\. Did you mean 'ens1'"):
        tree.survey(nic="ens11")


def test_a_virtio_card_has_the_interrupts_of_its_pci_device(tree):
    interrupts = tree.card("eth0", node=-1, speed=-1, virtio=True)
    (card,) = tree.survey().network.cards
    assert (card.numa_node, card.speed_mbit, list(card.interrupts)) == (None, None, interrupts)


def test_the_tightest_limit_among_a_groups_ancestors_counts(tree):
    tree.limit("cpu.max", "max 100000")
    tree.limit("cpu.max", "150000 100000", group="system.slice")
    tree.limit("memory.max", 1 << 30)
    tree.limit("memory.max", "max", group="system.slice")
    cgroup = tree.survey().cgroup
    assert (cgroup.cpu_quota, cgroup.memory_bytes) == (1.5, 1 << 30)


def test_a_version_1_container_finds_its_limits_at_the_top(tree):
    tree.write(
        "proc/self/cgroup", "4:memory:/docker/a\n3:cpuset:/docker/a\n2:cpu,cpuacct:/docker/a"
    )
    tree.limit("cpu.cfs_quota_us", 200_000, group="cpu")
    tree.limit("cpu.cfs_period_us", 100_000, group="cpu")
    tree.limit("cpuset.effective_cpus", "1-3", group="cpuset")
    tree.limit("memory.limit_in_bytes", 9223372036854771712, group="memory")
    tree.write("proc/self/status", "Cpus_allowed_list:\t0-2")
    machine = tree.survey()
    assert (machine.cgroup.cpu_quota, machine.cgroup.memory_bytes) == (2, None)
    assert machine.allowed == {1, 2}


def test_a_folder_that_is_no_machine_is_refused(tmp_path):
    with pytest.raises(InvalidConfig, match="names no CPU"):
        survey(SystemFiles(tmp_path))
