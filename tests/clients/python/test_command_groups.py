import subprocess
import sys

import pytest

_LISTING = """
import sys, typer
from bedkeeper.cli.app import commands
print(*typer.main.get_command(commands(sys.argv[1])).commands[sys.argv[2]].commands)
"""


@pytest.mark.parametrize(("group", "borrowed"), [("bed", "connect"), ("job", "submit")])
def test_a_group_that_is_loaded_alone_has_all_of_its_commands(group, borrowed):
    alone, among_all = (
        subprocess.check_output([sys.executable, "-c", _LISTING, first_word, group], text=True).split()
        for first_word in (group, "--help")
    )
    assert alone == among_all
    assert borrowed in alone
