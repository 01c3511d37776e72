import subprocess
import sys
from pathlib import Path

import pytest

import mq as package
from mq.testing.ports import reserved_port
from tests.cli.running import Mq


def test_the_installed_command_prints_its_version():
    printed = subprocess.check_output([Path(sys.executable).with_name("mq"), "--version"])
    assert printed.decode() == f"mq {package.__version__}\n"


def test_help_lists_every_command(mq):
    listed = {line.split()[0] for line in mq("--help").lines if line.startswith("  ")}
    assert listed >= {"serve", "dev", "topic", "produce", "consume", "cluster", "bench"}


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["topics"], "Did you mean 'topic', 'top'?"),
        (["topic", "create", "t", "-p", "many"], "not a valid int"),
        (["topic", "create", "t", "-c", "retention=1d"], "Did you mean 'retention.ms'?"),
        (["consume", "t", "-o", "@01/02/2026"], "Put the year first"),
    ],
)
def test_wrong_usage_gets_one_line_with_the_fix(mq, arguments, fix):
    assert fix in mq(*arguments).refusal(2)


def test_a_missing_broker_is_exit_3_with_advice_spelled_as_mq_was_started():
    with reserved_port() as port:
        result = Mq(f"127.0.0.1:{port}", MQ_COMMAND="scripts/run")(
            "topic", "list", "--timeout", 0.1
        )
    assert f"127.0.0.1:{port}" in result.refusal(3)
    assert "`scripts/run serve`" in result.err


def test_an_error_shows_what_was_typed_as_text(mq):
    line = mq("produce", "t", "[red]\x1b[2J\nfile").refusal(2)
    assert "[red]\\x1b[2J" in line


def test_a_quick_command_loads_neither_the_broker_nor_rich(cluster):
    result = Mq(cluster.servers, PYTHONPROFILEIMPORTTIME="1")("topic", "list")
    modules = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.code == 0
    assert "typer" in modules
    assert not modules & {"pydantic", "rich", "psutil", "mq.node", "mq.bench"}
