"""The hub's sentences as the board shows them."""

from zoneinfo import ZoneInfo

import pytest

from bedkeeper_web.sentences import for_the_board

TOKYO = ZoneInfo("Asia/Tokyo")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("bed check 'a <b>&c'", '<a href="/bed?name=a+%3Cb%3E%26c">“Check now”</a>'),
        ("bed check it's", "“Check now”"),
        ("bed list", '<a href="/beds">“Beds”</a>'),
        ("lab reopen", "“Reopen”"),
        ("job dispose 1f0c22 --reason TEXT", "“Dispose”"),
        ("job logs", "the job\u2019s output"),
        ("job status 1f0c22", '<a href="/job?id=1f0c22">the job\u2019s page</a>'),
        ("bed thaw <b> --force", "<code>bedkeeper bed thaw &lt;b&gt; --force</code>"),
        ("bookmark", "<code>bedkeeper bookmark</code>"),
    ],
)
def test_a_command_is_named_only_if_the_board_cannot_do_it(command, shown):
    assert for_the_board(f"Use `bedkeeper {command}`.", TOKYO, {}) == f"Use {shown}."


def test_a_cut_leaves_neither_a_time_in_utc_nor_half_a_command():
    sentence = "Until 2030-01-01 12:00 UTC. See `bedkeeper agent list`."
    assert [for_the_board(sentence, TOKYO, {}, most) for most in (24, 45)] == [
        "Until 2030-01-01 21:00...",
        "Until 2030-01-01 21:00 JST. See ...",
    ]
