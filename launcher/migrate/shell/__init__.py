"""Works out which commands a bash script would start, without starting any."""

from launcher.migrate.shell.reader import Script, read_flags, read_script
from launcher.migrate.shell.state import Command, Unknown, Unknowns

__all__ = ["Command", "Script", "Unknown", "Unknowns", "read_flags", "read_script"]
