"""The benchmarks run only by hand. This notices when a change leaves them unable to start."""

from benchmarks import __main__ as benchmarks
from benchmarks.peers import etcd_messages
from tests.support.tools import ROOT


def test_the_page_of_figures_names_every_benchmark():
    page = (ROOT / "docs/design/speed.md").read_text()
    assert [name for name in benchmarks.BENCHMARKS if f"`{name}`" not in page] == []


def test_etcds_messages_compile():
    assert etcd_messages().Grant(ttl=30).SerializeToString() == b"\x08\x1e"
