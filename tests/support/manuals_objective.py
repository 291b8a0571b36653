"""The manual's KTO plugin as it stands, under a name that every rank can import."""

from tests.support import manual

SOURCE = manual.example("objectives.md", "# kto.py")

exec(SOURCE)
