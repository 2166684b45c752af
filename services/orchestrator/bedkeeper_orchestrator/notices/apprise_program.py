"""Runs Apprise in a process of its own, which can be killed when it hangs, and whose memory and logs are not the hub's.

Each line of input is a JSON request, and each line of output a JSON string: why it failed, or nothing.
"""

import json
import logging
import sys
from logging.handlers import BufferingHandler

import apprise


def answer(request: dict[str, str], warnings: BufferingHandler) -> str:
    """A request with no body only checks the URL."""
    warnings.flush()
    notifier = apprise.Apprise()
    if not notifier.add(request["url"]) or len(notifier) != 1:
        return "Apprise does not take this as the URL of one service. Check it with `apprise --dry-run`."
    # Told that it is text, Apprise escapes it for a service that takes HTML or Markdown.
    if "body" not in request or notifier.notify(request["body"], request["title"], body_format="text"):
        return ""
    return " ".join(record.getMessage() for record in warnings.buffer)[:300] or "Apprise could not send it."


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    warnings = BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("apprise").addHandler(warnings)
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line), warnings)), file=answers, flush=True)


if __name__ == "__main__":
    main()
