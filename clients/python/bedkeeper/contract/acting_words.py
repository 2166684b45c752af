"""Names a person together with whoever acted for them."""


def person_words(name: str, acted_by: str) -> str:
    return f"{name} via {acted_by}" if acted_by else name
