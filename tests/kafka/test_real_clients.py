"""`scripts/kafka-clients` has the clients that need a JVM or Debian's kcat."""

import pytest

from tests.kafka.clients import python_clients
from tests.kafka.clients.programs import three_nodes


@pytest.mark.timeout(400)
def test_the_python_clients_on_their_defaults_keep_their_promises_through_two_kills(tmp_path):
    """It is one test so that they share the cluster and its kills. `tmp_path` gets every log."""
    with three_nodes(tmp_path) as bed:
        python_clients.through_kills(bed)
