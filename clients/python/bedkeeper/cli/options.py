"""The options that several commands share, and the connection that they all make."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer
from typer.core import TyperCommand, TyperGroup

from bedkeeper.cli.output import warn
from bedkeeper.contract.typed_values import pairs, whole_number
from bedkeeper.errors import InvalidArgument
from bedkeeper.resources.options import NeedOptions

if TYPE_CHECKING:
    from bedkeeper.client import Client

Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")]
RequestId = Annotated[str, typer.Option(metavar="ID", help="Makes a repeat give the first answer.", show_default=False)]
LeaseName = Annotated[str, typer.Argument(metavar="LEASE", help="A lease id, or a bed on which you have one lease.")]
JobId = Annotated[str, typer.Argument(metavar="JOB")]
BedName = Annotated[str, typer.Argument(metavar="BED")]
Reason = Annotated[str, typer.Option(metavar="R", help="Recorded, and shown to whoever this affects.")]
Needs = Annotated[
    Optional[list[str]],
    typer.Option("--need", metavar="TYPE[=N]", help="Devices of a type. Without it, the whole bed."),
]
Build = Annotated[Optional[str], typer.Option(metavar="B", help="The build that the bed must carry.")]
Labels = Annotated[Optional[list[str]], typer.Option("--label", metavar="K=V", help="A label that the bed must have.")]
Where = Annotated[
    Optional[list[str]],
    typer.Option(
        "--where",
        metavar="CONDITION",
        help="Such as 'rev!=v3', 'rev in (v2,v4)', '!wifi', 'memory_gb>=16', 'build<18' or 'board.chip=x2'.",
    ),
]


# The words that have named the command so far, such as "bed" and "list".
_command_words: list[str] = []


class _NotingGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        _command_words[:] = [*ctx.command_path.split()[1:], name or ""]
        return name, command, rest


def group(purpose: Optional[str] = None) -> typer.Typer:
    return typer.Typer(
        cls=_NotingGroup,
        help=purpose,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def program(name: str, purpose: str, *, can_act: bool = False) -> typer.Typer:
    """The top of a command, which has --version, and with `can_act` --as."""

    def print_version(is_asked: bool) -> None:
        if is_asked:
            from importlib.metadata import version

            print(name, version("bedkeeper"))
            raise typer.Exit

    version = typer.Option("--version", callback=print_version, is_eager=True, help="Print the version and exit.")

    def options(_: Annotated[bool, version] = False) -> None:
        pass

    def options_with_as(
        _: Annotated[bool, version] = False,
        person: Annotated[Optional[str], typer.Option("--as", metavar="NAME", help="Act for this person.")] = None,
    ) -> None:
        if person is not None:
            from bedkeeper.transport.target import ACT_FOR_VARIABLE, checked_person

            # So that the command which `exec` runs is that person too.
            os.environ[ACT_FOR_VARIABLE] = checked_person(person)

    app = group(purpose)
    app.callback()(options_with_as if can_act else options)
    return app


class CommandWithDashes(TyperCommand):
    """Keeps the words after "--" in `context.meta["after_dashes"]`, so that none is taken for an argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["after_dashes"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


@contextmanager
def connected() -> Iterator["Client"]:
    """The lab that the environment or `login` names. All of a command's calls are one trace."""
    from bedkeeper.client import Client
    from bedkeeper.transport.tracing import noting_failure, start_tracing, tracer

    start_tracing("bedkeeper-cli")
    name = " ".join(["bedkeeper", *_command_words])
    started = tracer().start_as_current_span(name, record_exception=False, set_status_on_exception=False)
    with started as span, noting_failure(span, typer.Exit), Client() as lab:
        if warning := lab.users.token_warning():
            warn(f"bedkeeper: {warning}")
        yield lab


def need_options(
    needs: Optional[list[str]], build: Optional[str], labels: Optional[list[str]], where: Optional[list[str]]
) -> NeedOptions:
    refuse_empty(build, "build")
    counts: Counter[str] = Counter()
    for typed in needs or ():
        name, has_count, count = typed.partition("=")
        counts[name] += whole_number(count, f"--need {typed}") if has_count else 1
    return {"need": counts, "build": build, "labels": pairs(labels, "--label", "site=north"), "where": where}


def refuse_empty(typed: Optional[str], option: str) -> None:
    """As from a script's unset variable, which must not pass for an option that was left out."""
    if typed is not None and not typed.strip():
        raise InvalidArgument(f"--{option} is empty. Name a {option}, or leave the option out.")


def address_counts(typed: Optional[list[str]]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for each in typed or ():
        subnet, _, count = each.rpartition("=")
        counts[subnet.strip()] += whole_number(count, f"--addresses {each}")
    return counts
