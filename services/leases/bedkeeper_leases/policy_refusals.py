"""Puts what the lab's policy refuses into words."""

from datetime import UTC, datetime

from bedkeeper import errors
from bedkeeper_leases.views import Row, Viewer

_TEAMS_SHOWN = 5


def quota_words(refusal: Row, viewer: Viewer) -> str:
    """Without a full stop."""
    name, most, held, labels = refusal["name"], refusal["most"], refusal["held"], refusal["labels"]
    is_own = refusal["user"] == viewer.caller.name
    if not (is_own or viewer.sees_everyone()):
        return "A limit on how many beds one user or team may hold has been reached"
    if refusal["is_team"]:
        subject = f"The team {name} may hold {most} at a time, and has"
    else:
        subject = f"You may hold {most} at a time, and have" if is_own else f"{name} may hold {most} at a time, and has"
    subject = subject.replace(" at a time", " bed at a time" if most == 1 else " beds at a time")
    at = f" at {datetime.fromisoformat(refusal['at']).astimezone(UTC):%Y-%m-%d %H:%M} UTC" if refusal["at"] else ""
    listed = ", ".join(labels) + (" and more" if held > len(labels) else "")
    return f"{subject} {held}{at}: {listed}" if held else f"{subject} none"


def over_quota(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    if refusal["grade"]:
        advice = "Try again when one has been given back, or ask an admin to raise the limit."
    else:
        advice = f"This asks for {refusal['asked']}. Ask for fewer, or ask an admin to raise the limit."
    metadata = {"cause": "quota"}
    if refusal["user"] == viewer.caller.name or viewer.sees_everyone():
        metadata["team" if refusal["is_team"] else "user"] = refusal["name"]
        metadata |= {"limit": str(refusal["most"]), "held": str(refusal["held"])}
    return errors.QuotaExceeded(f"{quota_words(refusal, viewer)}. {advice}", (), **metadata)


def kept_for_others(refusal: Row, viewer: Viewer) -> errors.BedkeeperError:
    teams = refusal["teams"]
    listed = " or ".join(teams[:_TEAMS_SHOWN]) + (" or others" if len(teams) > _TEAMS_SHOWN else "")
    who = "you are" if refusal["user"] == viewer.caller.name else f"{refusal['user']} is"
    return errors.NotAvailableToYou(
        f"{refusal['key']} is in the pool {refusal['rule']}, which is only for the team {listed}, and {who} not a "
        "member. Teams come from the provider's groups for a user who signs in through one. For any other, an admin "
        "runs `bedkeeper user set NAME --team`.",
        key=refusal["key"],
        pool=refusal["rule"],
        cause="pool",
    )
