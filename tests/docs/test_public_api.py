"""What users may rely on. A name or an argument may be added here, but none changed or removed."""

import inspect
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

import mq
from tests.docs.pages import ROOT

NAMES = {
    mq: """
        Admin Consumer Producer Transaction Delivery Receipt Record DeadLetter
        ClusterDescription CoordinatorStatus Election NodeInfo PossibleLoss
        Handover Move MoveProgress MoveStatus PlanProgress Principal Rule
        AlterationPreview TopicDescription PartitionDescription TransactionDescription
        GroupDescription GroupSummary MemberDescription OffsetChange PartitionProgress
        Error ClientClosed CommitUnknown CorruptRecord DeliveryError DiskFull Fenced GroupInUse
        DeserializationError
        InvalidConfig InvalidRequest MessageTooLarge MissingKey NotEnoughReplicas OffsetOutOfRange
        OutOfSequence PartitionsLost StorageFailed TimedOut TopicExists TransactionAborted
        Unauthorized Unavailable UnknownGroup UnknownTopic UnsupportedVersion
    """,
    mq.aio: "Admin Consumer Producer Transaction Delivery",
    mq.testing: "Cluster",
}

EVERY_CLIENT = "timeout=30.0, credentials=None, transport=None"
EVERY_PLAN = f"*, throttle={100 << 20}, dry_run=False"
SIGNATURES = {
    mq.Producer: {
        "__init__": "servers=None, *, acks='all', linger=0.005, compression=None, "
        f"buffer_bytes={64 << 20}, serializer=None, key_serializer=None, "
        f"transactional_id=None, transaction_timeout=60.0, {EVERY_CLIENT}",
        "send": "topic, value, key=None, *, headers=None, partition=None, timestamp=None",
        "send_many": "topic, values, keys=None",
        "flush": "timeout=None",
        "transaction": "consumer=None",
        "transports": "",
        "close": "",
    },
    mq.Delivery: {
        "result": "timeout=None",
        "exception": "timeout=None",
        "add_done_callback": "callback",
        "done": "",
    },
    mq.Consumer: {
        "__init__": "servers=None, topics=None, *, pattern=None, group=None, partitions=None, "
        "start='earliest', "
        "until=None, commit='after', commit_interval=1.0, isolation='read_committed', "
        "instance_id=None, session_timeout=10.0, max_poll_interval=300.0, on_assign=None, "
        f"on_revoke=None, on_lost=None, on_data_loss='raise', deserializer=None, "
        f"key_deserializer=None, {EVERY_CLIENT}",
        "poll": "timeout=1.0, max_records=None",
        "batches": "size=500, wait=1.0",
        "commit": "offsets=None",
        "seek": "topic, partition, to",
        "position": "topic, partition",
        "pause": "*partitions",
        "resume": "*partitions",
        "run": "handler, *, retries=3, backoff=0.1, max_backoff=30.0, transient=(), "
        "dead_letter=None",
        **dict.fromkeys(["rewind", "assignment", "caught_up", "stop", "transports", "close"], ""),
    },
    mq.Admin: {
        "__init__": f"servers=None, *, {EVERY_CLIENT}",
        "create_topic": "name, partitions=None, replicas=None, config=None, exist_ok=False",
        "alter_topic": "name, config",
        "add_partitions": "name, total",
        "seek_group": "name, to, topics=None, *, partitions=None, dry_run=False",
        **dict.fromkeys(["describe_topic", "delete_topic"], "name"),
        **dict.fromkeys(["describe_group", "delete_group"], "name"),
        "delete_group_offsets": "name, topic",
        "drain_node": "node, *, force=False, dry_run=False",
        "undrain_node": "node, *, dry_run=False",
        "rebalance": EVERY_PLAN,
        "remove_nodes": f"nodes, {EVERY_PLAN}",
        "set_replicas": f"topic, replicas, {EVERY_PLAN}",
        "wait_for_moves": "timeout=None",
        "throttle_moves": "throttle",
        **dict.fromkeys(["describe_moves", "cancel_plan"], ""),
        "allow_key": "name, public_key",
        "revoke_key": "name, public_key=None",
        **dict.fromkeys(
            ["add_acl", "remove_acl"],
            "name, rights, *, topics=(), groups=(), transactional_ids=(), cluster=False",
        ),
        "revoke_certificates": "name, before=None",
        "list_principals": "name=None",
        "whoami": "",
        "list_topics": "*, internal=False",
        **dict.fromkeys(["list_groups", "describe_cluster", "close"], ""),
    },
    mq.testing.Cluster: {
        "__init__": "nodes=1, shards=1, store=None, config=None, *, kafka=False, metrics=False, "
        "secure=False, directory=None, node_config=None, prefixes=None",
        "start": "node_id, wait=True, *, config=None",
        **dict.fromkeys(["kill", "stop", "pids", "data_dir"], "node_id"),
        "new_key": "name",
    },
}


def arguments(method):
    _, *parameters = inspect.signature(method).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


def has_docstring(thing):
    """Dataclasses and Cython write a signature there, which does not count."""
    text = thing.__doc__ or ""
    is_signature = text.partition("(")[0].split(".")[-1] == getattr(thing, "__name__", None)
    return bool((text.partition("\n")[2] if is_signature else text).strip())


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_the_public_names_are_these(module):
    assert sorted(module.__all__) == sorted(NAMES[module].split())
    assert all(getattr(module, name).__name__ == name for name in module.__all__)


@pytest.mark.parametrize("cls", SIGNATURES, ids=lambda cls: cls.__name__)
def test_the_arguments_and_defaults_are_these(cls):
    assert {name: arguments(getattr(cls, name)) for name in SIGNATURES[cls]} == SIGNATURES[cls]


def test_everything_public_has_a_docstring():
    public = {module.__name__: module for module in NAMES}
    for module in NAMES:
        for cls in (getattr(module, name) for name in module.__all__):
            public[f"{module.__name__}.{cls.__name__}"] = cls
            for owner in (base for base in cls.__mro__ if base.__module__.startswith("mq")):
                for name, member in vars(owner).items():
                    is_call = inspect.isroutine(member) and not name.startswith("_")
                    is_computed = isinstance(member, property) or inspect.isgetsetdescriptor(member)
                    if is_call or (is_computed and not name.startswith("_")):
                        public[f"{module.__name__}.{cls.__name__}.{name}"] = getattr(cls, name)
    assert {"mq.Record.json", "mq.aio.Producer.send", "mq.Consumer.stopped"} <= public.keys()
    missing = [name for name, thing in public.items() if not has_docstring(thing)]
    assert not missing, " ".join(missing)


def test_users_programs_pass_strict_mypy():
    assert resources.files("mq").joinpath("py.typed").is_file()
    programs = [Path(__file__).with_name("typed_program.py"), *(ROOT / "examples").glob("*.py")]
    command = [sys.executable, "-m", "mypy", "--strict", *programs]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
