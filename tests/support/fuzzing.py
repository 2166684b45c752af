"""Strategies that spoil a good document, since wholly random input seldom gets past a reader's first line."""

import os
from copy import deepcopy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# With a count, each test tries that many fresh examples. Without, it tries the same few each time.
_EXAMPLES = int(os.getenv("BEDKEEPER_TEST_FUZZ") or 0)
fuzzing = settings(
    max_examples=_EXAMPLES or 60,
    derandomize=not _EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

_AWKWARD = (
    *(
        "",
        " ",
        "/",
        "~",
        "/~",
        "/-",
        "/a/0",
        "\0",
        "\ud800",
        "²",
        "٣",
        "İ",
        "ß",
        "9" * 5000,
        "a/b",
        "a{99999999999999}",
    ),
    *("(", "(?i", "(?P<a>", "[[a]](x)", "(?L)(a)", "(" * 2000, "${job.build}", "0s", "-1s", "1e400h", "999999999999d"),
    *("::", "::/0", "0.0.0.0/0", "10.0.0.1/33", "fe80::1%a/64", "::ffff:1.2.3.4/96", "1.1.1.9-1.1.1.1", "http://["),
)
_YAML = (
    *(b"!!binary ", b"!!timestamp ", b"!!int ", b"!!float ", b"!!bool ", b"!!set ", b"!!omap ", b"!!map ", b"!!seq "),
    *(b"!x ", b"&a ", b"*a ", b"<<: ", b"? ", b"= ", b"- ", b": ", b"\n", b"\t", b"[", b"{", b'"', b"\n---\n", b"#"),
    *(
        b'"\\ud800"',
        b'"\\U00110000"',
        b'"\\UFFFFFFFF"',
        b"2026-13-45",
        b"0o9",
        b"0x_",
        b"1:99",
        b"%YAML 9.9\n",
        b"\xff",
    ),
)


def _parts(tree):
    yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _parts(child)


@st.composite
def spoiled(draw, tree, most=3):
    """The JSON value with a few members dropped, added or replaced, by anything or by another of its own parts."""
    parts, tree = list(_parts(tree)), deepcopy(tree)
    text = st.sampled_from(_AWKWARD) | st.text(st.characters(exclude_categories=()), max_size=8)
    plain = (
        text | st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([-1, 2**31, 2**64, 10**400])
    )
    values = plain | st.sampled_from(parts) | st.lists(plain, max_size=2) | st.dictionaries(text, plain, max_size=2)
    for _ in range(draw(st.integers(1, most))):
        places = [
            (part, key)
            for part in _parts(tree)
            if isinstance(part, dict | list)
            for key in (part if isinstance(part, dict) else range(len(part)))
        ]
        if not places:
            break
        part, key = draw(st.sampled_from(places))
        match draw(st.sampled_from(["replace", "replace", "replace", "drop", "add"])):
            case "replace":
                part[key] = deepcopy(draw(values))
            case "drop":
                del part[key]
            case "add" if isinstance(part, dict):
                part[draw(text)] = deepcopy(part[key])
            case "add":
                part.append(deepcopy(part[key]))
    return tree


@st.composite
def garbled(draw, content):
    """The bytes with a few stretches cut or overwritten, often where a value starts."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        if draw(st.booleans()):
            start = content.find(b": ", start) + 2
        end = start + draw(st.sampled_from([0, 0, 1, 5, 40]))
        content = content[:start] + draw(st.sampled_from(_YAML) | st.binary(max_size=3)) + content[end:]
    return content
