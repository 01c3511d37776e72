import pytest

from mq.machine.cgroup import Cgroup
from mq.machine.network import Network
from mq.machine.survey import Machine
from mq.machine.topology import Core, Topology
from mq.node import NodeConfig
from mq.node.cores import CpuAssignment, plan_cores
from mq.protocol.errors import InvalidConfig
from mq.transport.address import Address
from tests.machine.trees import Tree, two_sockets


def loops(plan):
    return [cpu for seat in plan.shards for cpu in sorted(seat.loop)]


def span(first, last):
    return set(range(first, last + 1))


def plain(cores, threads=1):
    each = [Core(tuple(range(n, cores * threads, cores)), 0, 0) for n in range(cores)]
    topology = Topology(tuple(each), frozenset(), {})
    network = Network(None, "", (), ())
    return Machine(topology, topology.online, Cgroup(None, None, None), network, None, 1 << 40)


def test_on_two_sockets_the_router_is_by_the_card_and_each_shard_has_a_core(tmp_path):
    plan = two_sockets(tmp_path).plan()
    assert plan.interrupts == span(32, 34) | span(96, 98)
    assert plan.router == CpuAssignment({35}, span(36, 39) | span(100, 103))
    assert plan.router_io_threads == 4
    assert loops(plan) == [*range(40, 64), *range(8)]
    assert plan.shards[0].helpers == {104}
    assert plan.shards[-1].helpers == {71} | span(8, 31) | span(72, 95)


def test_with_eight_numa_nodes_shards_fill_the_cards_socket_first(tmp_path):
    tree = Tree(tmp_path, sockets=2, cores=32, threads=2, nodes=4)
    tree.card("ens1", node=6)
    plan = tree.plan()
    assert plan.router.loop | plan.router.helpers <= span(48, 55) | span(112, 119)
    assert loops(plan) == [*range(32, 48), *range(56, 64), *range(8)]


def test_without_smt_helpers_get_the_spare_cores_of_their_numa_node(tmp_path):
    tree = Tree(tmp_path, cores=80)
    tree.card("eth0")
    plan = tree.plan()
    assert loops(plan) == list(range(8, 40))
    assert plan.shards[0].helpers == {8} | span(40, 79)


def test_offline_cpus_are_never_used(tmp_path):
    plan = Tree(tmp_path, cores=6, threads=2, offline=[1, 7, 2, 9]).plan()
    assert plan.router == CpuAssignment({0}, {6})
    assert plan.shards == (
        CpuAssignment({3}, {3}),
        CpuAssignment({4}, {10}),
        CpuAssignment({5}, {11}),
        CpuAssignment({8}, {8}),
    )


def test_a_cpuset_far_from_the_card_holds_the_whole_plan(tmp_path):
    tree = two_sockets(tmp_path)
    tree.limit("cpuset.cpus.effective", "4-7,68-69", group="system.slice")
    plan = tree.plan()
    assert plan.node == {4, 5, 6, 7, 68, 69}
    assert (plan.router, loops(plan)) == (CpuAssignment({4}, {68}), [5, 6, 7])
    with pytest.raises(InvalidConfig, match=r"CPU 8, which .* Choose from 4-7,68-69"):
        tree.plan(cpus="6-9")


def test_a_card_on_a_node_with_only_memory_puts_the_router_on_the_nearest_cores(tmp_path):
    tree = Tree(tmp_path, sockets=2, cores=4)
    tree.numa_node(2, [], [24, 14, 10])
    tree.card("eth0", node=2)
    assert tree.plan().router == CpuAssignment({4}, {5})


def test_a_vm_without_numa_files_is_one_node(tmp_path):
    tree = Tree(tmp_path, cores=4, nodes=0, governor=None)
    tree.card("eth0", node=-1, speed=-1, virtio=True)
    assert (tree.plan().router, loops(tree.plan())) == (CpuAssignment({0}, {0}), [1, 2, 3])


@pytest.mark.parametrize(("quota", "shards"), [(50_000, 1), (250_000, 1), (600_000, 5)])
def test_a_cpu_quota_bounds_the_shards_and_leaves_them_unpinned(tmp_path, quota, shards):
    tree = Tree(tmp_path, cores=16)
    tree.limit("cpu.max", f"{quota} 100000")
    assert tree.plan().shards == (CpuAssignment(span(0, 15), span(0, 15)),) * shards


@pytest.mark.parametrize(("shm_mib", "shards"), [(64, 2), (1, 1)])
def test_the_default_shards_fit_in_shared_memory(tmp_path, shm_mib, shards):
    tree = Tree(tmp_path, cores=16)
    tree.shm(shm_mib << 20)
    assert len(tree.plan().shards) == shards


@pytest.mark.parametrize(
    ("cores", "threads", "shards"), [(2, 1, None), (2, 2, None), (3, 1, None), (8, 1, 1), (4, 2, 4)]
)
def test_a_small_machine_or_a_node_that_does_not_fit_it_is_not_pinned(cores, threads, shards):
    machine = plain(cores, threads)
    plan = plan_cores(NodeConfig(shards=shards), machine)
    assert plan.unpinned_because
    assert {plan.router, *plan.shards} == {CpuAssignment(machine.allowed, machine.allowed)}


def test_given_cpus_are_always_pinned_and_siblings_come_before_sharing():
    def plan(cpus, shards=None):
        planned = plan_cores(NodeConfig(cpus=cpus, shards=shards), plain(8, threads=2))
        return planned.router.loop, loops(planned)

    assert plan((2, 3)) == ({2}, [3])
    assert plan((2, 10)) == ({2}, [10])
    assert plan((2, 3, 10, 11), shards=2) == ({2}, [3, 10])
    assert plan((2, 3), shards=3) == ({2, 3}, [2, 3, 2])


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_a_core_more_is_never_a_shard_less_and_no_loop_shares_its_cpu(threads):
    before = 0
    for cores in range(4, 70):
        plan = plan_cores(NodeConfig(), plain(cores, threads))
        assert before <= len(plan.shards) <= 32
        before = len(plan.shards)
        seats = [plan.router, *plan.shards]
        busy = {min(seat.loop) for seat in seats}
        assert len({cpu % cores for cpu in busy}) == len(seats)
        assert not busy & (plan.interrupts | plan.spare)
        for seat in seats:
            assert seat.helpers
            assert seat.helpers & busy <= (seat.loop if threads == 1 else set())


def test_the_kafka_listener_takes_a_shards_core_or_shares_the_routers():
    listen = Address("127.0.0.1", 9092)
    plan = plan_cores(NodeConfig(kafka_listen=listen), plain(4))
    assert (plan.router.loop, plan.kafka.loop, loops(plan)) == ({0}, {1}, [2, 3])
    plan = plan_cores(NodeConfig(kafka_listen=listen, shards=3), plain(4))
    assert (plan.router.loop, plan.kafka.loop, loops(plan)) == ({0}, {0}, [1, 2, 3])
