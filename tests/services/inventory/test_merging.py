"""What an import does to the manifest's text, and what it leaves of the manifest's own values."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from bedkeeper_inventory.manifest.importing import import_bed, import_beds
from bedkeeper_inventory.manifest.reader import read_manifest
from bedkeeper_inventory.manifest.report import Report
from bedkeeper_inventory.manifest.yaml_editing import edit_yaml
from bedkeeper_inventory.manifest.yaml_trees import read_yaml

LAB = """\
# The lab in Zürich 🧪
schema: test-bed-manifest@1
_usual: &usual {type: dut, labels: {rev: 1.10}}  # For every board.

beds:
- name: a   # By the window.
  agent: rack-1
  labels: {owner: ops, site: north}
  devices: &boards
    # The first board.
    - <<: *usual
      name: d
      management: 203.0.113.9
      installed: {build: '1.0', base: one}
      ssh: {host: 203.0.113.9, user: ops, secret: key}
      ipv4:
      - 192.0.2.1/28  # Front.
      # The back.
      - 192.0.2.17/28  # Back.
  reserved:  # None yet.
- {name: b, devices: [{<<: *usual, name: e}]}  # On loan.
# The end.
"""
COMMENTS = [line[line.index("#") :] for line in LAB.splitlines() if "#" in line]


def merged(*beds, into=None):
    into = into or LAB.encode()
    previous = read_manifest(into, Report())
    content, manifest, changes = import_beds(json.dumps({"beds": beds}).encode(), into, previous, report := Report())
    return content, manifest, changes, report


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_only_the_values_that_change_are_written_again(newline, encoding):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    export = {"devices": [{"name": "D", "type": "server", "ipv4": ["192.0.2.2/28"]}], "reserved": ["192.0.2.3"]}
    content, _ = import_bed(json.dumps(export).encode(), "a", saved(LAB), report := Report())
    expected = (
        LAB.replace("192.0.2.1/28", "192.0.2.2/28")
        .replace("- 192.0.2.17/28  # Back.", "# Back.")
        .replace("# Back.", "# Back.\n      type: server")
        .replace("reserved:", "reserved: [192.0.2.3]")
    )
    assert (content, report.warnings) == (saved(expected), [])


def test_a_new_bed_is_added_in_the_file_s_style():
    content, *_ = merged({"name": "c", "devices": [{"name": "f", "type": "dut", "installed": {"build": "10.10"}}]})
    added = "- name: c\n  devices:\n  - name: f\n    type: dut\n    installed:\n      build: '10.10'\n"
    assert content.decode() == LAB.replace("# The end.", f"{added}# The end.")
    empty = b"schema: test-bed-manifest@1\nbeds: []  # Soon.\n"
    assert merged({"name": "c"}, into=empty)[0] == b"schema: test-bed-manifest@1\nbeds:   # Soon.\n  - name: c\n"


TEXTS = st.sampled_from(["", "a", "10.10", "x: y", "a, b]", "# c", "null", "ü\n2", "*d", "<<", "- e"])
TREES = st.recursive(
    TEXTS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2), max_leaves=4
)


def changed(data, tree):
    """A copy with one value replaced, added or removed."""
    if isinstance(tree, str) or not tree or data.draw(st.integers(0, 7)) == 0:
        return data.draw(TREES)
    copy = tree.copy()
    step = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    match data.draw(st.integers(0, 7)):
        case 0:
            del copy[step]
        case 1:
            copy = [*copy, data.draw(TREES)] if isinstance(tree, list) else copy | {"new": data.draw(TREES)}
        case _:
            copy[step] = changed(data, tree[step])
    return copy


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_change_keeps_every_comment_and_alters_no_other_value(data):
    text = LAB + "_again: *boards\n_text: |  # Two lines.\n  one\n  two\n_last: [a,  # First.\n  b]\n"
    tree = read_yaml(text.encode(), Report())
    for key in data.draw(st.lists(st.sampled_from([*tree, "beds", "beds"]), min_size=1, max_size=4)):
        tree = tree | {key: changed(data, tree[key])}
    edited = edit_yaml(text.encode(), tree, report := Report())
    assert (read_yaml(edited, Report()), report.warnings) == (tree, [])
    assert [each for each in [*COMMENTS, "# Two lines.", "# First."] if each not in edited.decode()] == []


def test_a_layout_that_cannot_be_added_to_still_keeps_its_comments():
    edited = edit_yaml(b"a: [b: c]  # Short.\n", {"a": [{"b": "c", "d": "e"}]}, report := Report())
    assert edited == b"# Short.\na:\n- b: c\n  d: e\n"
    assert "layout" in report.warnings[0].message


def test_what_people_added_to_the_manifest_stays():
    device = {"name": "d", "labels": {"chip": "x2"}, "installed": {"build": "1.0"}, "ssh": {"host": "203.0.113.10"}}
    beds = [{"name": "A", "labels": {"SITE": None, "rack": "3"}, "devices": [device]}]
    content, manifest, changes, _ = merged(*beds)
    [after] = yaml.load(content, yaml.BaseLoader)["beds"][0]["devices"]
    assert after["ssh"] == {"host": "203.0.113.10", "user": "ops", "secret": "key"}
    assert (after["installed"]["base"], after["labels"]) == ("one", {"rev": "1.10", "chip": "x2"})
    assert (list(manifest.bed("a").labels), list(manifest.bed("b").devices[0].labels)) == (["owner", "rack"], ["rev"])
    assert (changes[0], changes[-1]) == ("  bed a", "+ ssh of d: {host: 203.0.113.10}")
    assert merged(*beds, into=content)[::2] == (content, [])
    _, manifest, *_ = merged({"name": "a", "devices": [{"name": "d", "installed": {"build": "2.0"}}]})
    assert (manifest.bed("a").devices[0].build, manifest.bed("a").devices[0].base) == ("2.0", "")


def test_a_login_with_no_secret_does_not_break_a_bed_that_an_agent_serves():
    *_, report = merged({"name": "a", "devices": [{"name": "n", "type": "dut", "ssh": {"host": "203.0.113.11"}}]})
    assert (report.problems, [each.pointer for each in report.warnings]) == ([], ["/beds/0/devices/0/ssh"])


def test_a_device_that_moved_is_not_left_in_two_beds():
    moved = {"name": "d", "type": "dut", "management": "203.0.113.9/24"}
    [problem] = merged({"name": "b", "devices": [moved]})[3].problems
    assert (problem.pointer, problem.message[:29]) == ("/beds/0/devices/0", "a has a device with this name")
    elsewhere = {"name": "b", "network": "other", "devices": [moved]}
    assert merged({"name": "a", "network": "one", "devices": [{"name": "d"}]}, elsewhere)[3].problems == []


def dut(name="d", **fields):
    return {"name": name, "type": "dut", **fields}


def beds_of(network="", **devices):
    return [{"name": name, "devices": own} | ({"network": network} if network else {}) for name, own in devices.items()]


AT_9, AT_10 = ({"management": f"203.0.113.{number}"} for number in (9, 10))
WIRED, CONSOLE = {"ipv4": ["192.0.2.1/28"]}, {"console": "telnet://203.0.113.1:2001"}
NUMBERED = {"labels": {"serial_number": "F1"}}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (beds_of(a=[dut(), dut("e")]), beds_of(a=[dut("e")], b=[dut()]), "no longer give it"),
        (beds_of(a=[dut()], c=[dut()]), beds_of(a=[], b=[dut()], c=[dut()]), "no longer give it"),
        (beds_of(a=[dut(**AT_9)]), beds_of(a=[], b=[dut(**AT_10)]), "no longer give it"),
        (beds_of("red", a=[dut(**AT_9)]), beds_of(b=[dut(**AT_9)]), "and management address"),
        (beds_of(a=[dut(**AT_9)]), beds_of("red", b=[dut(**AT_9)]), "and management address"),
        (beds_of(a=[dut(**WIRED)]), beds_of(b=[dut(interfaces={"eth0": WIRED})]), "and address"),
        (beds_of(a=[dut(**CONSOLE)]), beds_of(b=[dut(**CONSOLE)]), "and console"),
        (beds_of(a=[dut(**NUMBERED, **AT_9)]), beds_of(b=[dut(**NUMBERED, **AT_10)]), "and serial number"),
        (beds_of(a=[dut(**WIRED)]), beds_of(a=[dut(**WIRED)], b=[dut(**WIRED)]), ""),
        (beds_of(a=[dut(**WIRED)]), beds_of("red", b=[dut(**WIRED)]), ""),
        (beds_of(a=[dut(**WIRED, **AT_9)]), beds_of(b=[dut(**WIRED, **AT_10)]), ""),
        (beds_of(a=[dut(**AT_9)], c=[dut()]), beds_of(a=[dut("e")], b=[dut(**AT_10)]), ""),
    ],
)
def test_a_moved_device_is_told_from_another_of_its_name(first, second, words):
    content, *_ = merged(*first, into=b"schema: test-bed-manifest@1\nbeds: []\n")
    problems = merged(*second, into=content)[3].problems
    assert [each.message.startswith("a has") and words in each.message for each in problems] == [True] * bool(words)


def test_a_name_alone_gives_a_warning():
    *_, report = merged(*beds_of(c=[dut("e")]))
    assert (report.problems, ["b has a device with this name" in each.message for each in report.warnings]) == (
        [],
        [True],
    )
