"""The demo lab."""

from importlib.resources import files

from bedkeeper_deploy.hub import Hub


def publish_demo_beds(hub: Hub) -> bool:
    """False if the lab has a manifest of its own, which is never replaced."""
    manifest = (files(__name__) / "lab.yaml").read_bytes()
    with hub.admin_client() as lab:
        if any(version.name == "beds" for version in lab.documents.current()):
            return lab.documents.get("beds").content == manifest
        lab.documents.put("beds", manifest)
    return True
