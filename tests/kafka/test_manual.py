import re

from kio.index import load_request_schema
from kio.schema.api_versions.v0 import ApiVersionsRequest

from tests.docs.pages import ROOT
from tests.kafka.raw import RawClient


def test_the_manual_lists_exactly_the_apis_and_versions_that_are_advertised(kafka):
    with RawClient(kafka.kafka_address(1)) as client:
        advertised = client.ask(ApiVersionsRequest()).api_keys
    expected = []
    for api in advertised:
        name = load_request_schema(api.api_key, api.max_version).__name__.removesuffix("Request")
        ends = sorted({api.min_version, api.max_version})
        expected.append(f"{name} " + "\N{EN DASH}".join(map(str, ends)))
    page = (ROOT / "docs/guide/kafka.md").read_text()
    table = page.partition("| APIs and versions |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"\w+ \d[^, ]*", table)) == sorted(expected)
