"""Puts a change to a user or a token into words."""

from bedkeeper.api.identity.v1 import identity_service_pb2 as api
from bedkeeper.cli.output import clock
from bedkeeper.contract.enums import word_for


def change_words(change: api.Change) -> str:
    """Such as "role user -> admin; teams none -> radio"."""
    before, after = _rights(change.before), _rights(change.after)
    if change.kind == api.CHANGE_KIND_USER_ADDED:
        return "added: " + "; ".join(f"{name} {value}" for name, value in after.items() if value)
    if change.kind == api.CHANGE_KIND_USER_CHANGED:
        differences = [
            f"{name} {before[name] or 'none'} -> {value or 'none'}"
            for name, value in after.items()
            if value != before[name]
        ]
        for words, user in (("now acts for", change.after), ("no longer acts for", change.before)):
            differences += [f"{words} {', '.join(user.acts_for)}"] if user.acts_for else []
        return "; ".join(differences)
    if change.kind == api.CHANGE_KIND_TOKEN_ISSUED:
        return f"token {change.token.token_id} issued, until {clock(change.token.expires_at)}"
    if change.kind == api.CHANGE_KIND_TOKEN_REVOKED:
        return f"token {change.token.token_id} revoked"
    return word_for(api.ChangeKind, change.kind).replace("_", " ").replace("-", " ").removeprefix("user ")


def _rights(user: api.User) -> dict[str, str]:
    return {
        "role": word_for(api.Role, user.role),
        "features": ", ".join(word_for(api.Feature, feature) for feature in user.features),
        "teams": ", ".join(user.teams),
        "priority ceiling": str(user.priority_ceiling or ""),
    }
