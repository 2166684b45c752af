"""The `bedkeeper` command. Its subcommands are imported only to run it, since other programs use this package too."""

from bedkeeper.transport.program_setup import collect_garbage_less_often


def main() -> None:
    collect_garbage_less_often()
    from bedkeeper.cli.app import run

    run()
