"""Whether a bundle asks for packages."""

import io
import zipfile


def has_requirements(bundle: bytes) -> bool:
    """Only a zip is looked into, as the client packs one. A compressed tar would have to be unpacked in the hub."""
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            return "requirements.txt" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError):
        return False
