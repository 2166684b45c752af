"""The options that several of `bedkeeperd`'s commands share."""

from pathlib import Path
from typing import Annotated

import typer

from bedkeeper_launcher.plan import default_state

State = Annotated[
    Path | None, typer.Option(metavar="DIR", help=f"The lab's data and logs. [default: {default_state()}]")
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="BEDKEEPER_DATABASE_URL", help="Your own PostgreSQL, not a private cluster."),
]
UnitUser = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who runs it. [default: the folder's owner, or else you]")
]
