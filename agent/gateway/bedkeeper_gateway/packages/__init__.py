"""Installs what a bundle's requirements.txt asks for, on top of the host's environment."""
