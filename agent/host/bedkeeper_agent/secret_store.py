"""The devices' passwords and private keys, one file each. Every use reads the file, so a change needs no restart."""

import json
import re
from pathlib import Path

import asyncssh

from bedkeeper.contract.secret_names import SECRET_NAME_RULE, secret_name
from bedkeeper.errors import InvalidArgument, NotFound
from bedkeeper_common.durable_files import sync_folder, write_durably
from bedkeeper_gateway.devices.login import key_lines

LONGEST_SECRET = 64 * 1024
_PUBLIC_KEY = re.compile(r"(?:ssh|ecdsa|sk)-\S+ AAAA|-+ ?BEGIN [A-Z0-9 ]*(?:PUBLIC KEY|CERTIFICATE)")


def is_private_key(secret: str) -> bool:
    return "PRIVATE KEY-----" in secret


def secret_in(content: bytes) -> str:
    """A password or a private key, however an editor or a shell saved it. No error shows any of it."""
    if len(content) > LONGEST_SECRET:
        raise InvalidArgument("This is over 64 KiB, so it is no password or private key.")
    try:
        text = re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content)))
        text.encode()
    except UnicodeError:
        raise InvalidArgument("This is not text. Save it as UTF-8, and a key in OpenSSH or PEM form.") from None
    if is_private_key(text):
        return _private_key_in(text)
    if text.startswith("PuTTY-User-Key-File"):
        raise InvalidArgument("This is a PuTTY key. Convert it with `puttygen KEY.ppk -O private-openssh -o KEY`.")
    if _PUBLIC_KEY.match(text.lstrip()):
        raise InvalidArgument("This is a public key. Give the private one, whose file has no .pub at its end.")
    # Spaces may be part of a password.
    if not (password := text.strip("\n")).strip():
        raise InvalidArgument("The secret is empty. Give a password or a private key on standard input.")
    if len(password.splitlines()) > 1 or "\0" in password:
        raise InvalidArgument("This is not a private key, and a password is one line of text.")
    return password


def _private_key_in(text: str) -> str:
    key = "".join(f"{line.strip()}\n" for line in text.strip().splitlines())
    try:
        asyncssh.import_private_key(key)
    except ValueError as error:
        # A key that has a passphrase is kept as it is.
        if "passphrase" not in str(error).lower():
            raise InvalidArgument("This private key is damaged or cut short, or of an unknown kind.") from None
    return key


class SecretStore:
    def __init__(self, state: Path) -> None:
        self.folder = state / "secrets"

    def names(self) -> list[str]:
        found = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(path.name for path in found if secret_name(path.name))

    def get(self, name: str) -> str:
        try:
            return self._file(name).read_text(encoding="utf-8")
        except FileNotFoundError:
            raise NotFound(
                f"The agent has no secret {name}. On its lab host, an admin stores it with "
                f"`bedkeeperd agent secret {name} --state DIR < FILE`."
            ) from None

    def password(self, name: str) -> str:
        """Never a private key, which would otherwise be sent whole to whatever asked for a password."""
        if is_private_key(secret := self.get(name)):
            raise InvalidArgument(f"The secret {name} is a private key, and a password is needed here.")
        return secret

    def values(self) -> list[str]:
        """What no answer or log may hold."""
        every = map(self.get, self.names())
        return [part for each in every for part in (key_lines(each) if is_private_key(each) else [each])]

    def put(self, name: str, secret: str) -> bool:
        """Gives whether it replaced one."""
        file = self._file(name)
        self.folder.mkdir(0o700, exist_ok=True)
        existed = file.exists()
        write_durably(file, secret)
        return existed

    def remove(self, name: str) -> None:
        try:
            self._file(name).unlink()
        except FileNotFoundError:
            raise NotFound(f"The agent has no secret {name}.") from None
        sync_folder(self.folder)

    def _file(self, name: str) -> Path:
        if not (folded := secret_name(name)):
            raise InvalidArgument(f"A secret's name is {SECRET_NAME_RULE}. The secret itself goes on standard input.")
        return self.folder / folded
