import subprocess

import pytest

from mq.machine.files import SystemFiles
from mq.node import load_config
from mq.tuning.report import examine
from mq.tuning.script import script
from tests.machine.trees import CPU, Tree, two_sockets


def findings(tree, **settings):
    return examine(load_config(None, settings), SystemFiles(tree.root)).findings


def advice(tree, verdict="change", **settings):
    found = [each for each in findings(tree, **settings) if each.verdict == verdict]
    return {each.check: f"{each.found} {each.reason} {each.remedy}" for each in found}


def run_script(tree, shell="bash"):
    text = script(findings(tree), tree.root)
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    return subprocess.run([shell], input=text, text=True, capture_output=True, cwd=tree.root)


@pytest.fixture
def tuned(tmp_path):
    tree = Tree(tmp_path, sockets=2, cores=4)
    tree.card("ens1")
    tree.dirty(background_bytes=256 << 20, background_ratio=0)
    assert advice(tree) == advice(tree, "note") == {}
    return tree


def test_examining_changes_nothing_and_the_script_cures_all_it_found(tmp_path):
    tree = two_sockets(tmp_path, governor="powersave")
    tree.write("proc/sys/kernel/numa_balancing", 1)
    tree.dirty(bytes=100 << 20, ratio=0)
    before = tree.contents()
    assert set(advice(tree)) == {"governor", "numa", "interrupts", "dirty pages"}
    assert tree.contents() == before
    assert run_script(tree, "sh").returncode == 0
    assert advice(tree) == {}
    assert tree.contents().keys() == before.keys()


def test_each_card_of_a_bond_gets_free_cpus_on_its_own_numa_node(tmp_path):
    tree = Tree(tmp_path, sockets=2, cores=32)
    first, second = tree.card("ens1", node=0, queues=4), tree.card("ens2", node=1, queues=4)
    (unrelated,) = tree.card("eno1", speed=1000, queues=1)
    tree.stack("bond0", "ens1", "ens2")
    tree.route("bond0")
    tree.write("proc/812/comm", "irqbalance")
    assert run_script(tree).returncode == 0
    placed = [
        (tmp_path / f"proc/irq/{number}/smp_affinity_list").read_text().strip()
        for number in (*first, *second, unrelated)
    ]
    assert placed == ["0", "1", "2", "0", "40", "41", "42", "43", "0-63"]
    assert "IRQBALANCE_BANNED_CPULIST=3-39 " in advice(tree, "note")["interrupts"]


def test_names_from_the_system_stay_text_in_the_script(tmp_path):
    tree = Tree(tmp_path / "it's $(touch made) here", cores=12, governor="a\ntouch made\n\x1b[2J")
    tree.card("`touch made`;\ntouch made\\")
    assert all(map(str.isprintable, script(findings(tree), tree.root).split("\n")))
    assert run_script(tree).returncode == 0
    assert not list(tmp_path.rglob("made"))
    assert advice(tree) == {}


def test_a_write_that_fails_is_named_and_stops_no_other(tmp_path):
    tree = Tree(tmp_path, cores=2, governor="ondemand")
    text = script(findings(tree), tree.root)
    (tmp_path / CPU / "cpu0/cpufreq/scaling_governor").unlink()
    done = subprocess.run(["bash"], input=text, text=True, capture_output=True)
    assert done.returncode == 1
    assert "cpu0/cpufreq" in done.stderr
    assert advice(tree) == {}


def test_a_bare_vm_has_nothing_to_change(tmp_path):
    tree = Tree(tmp_path, cores=2, nodes=0, governor=None, memory_gib=8)
    tree.card("eth0", node=-1, speed=-1, virtio=True)
    assert advice(tree) == {}


@pytest.mark.parametrize(
    ("spoil", "settings", "check", "words"),
    [
        (lambda tree: tree.shm(64 << 20), {}, "/dev/shm", "Only 2 of 6 shards"),
        (lambda tree: tree.shm(64 << 20), {"shards": 3}, "/dev/shm", "cannot start"),
        (lambda tree: tree.open_files(1024, 4096), {}, "open files", "4,096"),
        (lambda tree: tree.limit("cpu.max", "250000 100000"), {}, "quota", "2.5 CPUs"),
        (lambda tree: tree.limit("memory.max", 1 << 30), {}, "memory", "cgroup allows 1.0 GiB"),
        (lambda tree: tree.limit("cpuset.cpus.effective", "4-7"), {}, "numa", "CPUs 0-3"),
    ],
)
def test_each_shortage_is_named(tuned, spoil, settings, check, words):
    spoil(tuned)
    found = advice(tuned, **settings)
    assert list(found) == [check]
    assert words in found[check]


def test_a_faster_card_than_the_default_routes_is_pointed_out(tuned):
    tuned.card("eno1", speed=1000)
    tuned.route("eno1")
    assert "faster one: ens1, 25 Gbit/s" in advice(tuned, "note")["nic"]
    assert advice(tuned, "note", nic="ens1") == {}
