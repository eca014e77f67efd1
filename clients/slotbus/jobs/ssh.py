"""The ssh command line. ssh gives its command to a shell, so that command never varies."""

import re
import shlex
import shutil
import sys

from slotbus.client.identity import ClientSettings
from slotbus.runtime.errors import ConfigError

CONNECTED = b"slotbus-connected\n"
ADDRESS_HINT = "give its reporter --attributes address:HOST"

# One line with no single quote, backslash or `!`, so that csh and fish pass it on too.
_FIND_AGENT = (
    "echo slotbus-connected; IFS= read -r program; IFS= read -r python; "
    'if [ -n "$program" ]; then exec "$program" agent; fi; '
    'if "$python" -P -c "import slotbus.cli" </dev/null 2>/dev/null; '
    'then exec "$python" -P -m slotbus.cli agent; fi; '
    'PATH="$PATH:$HOME/.local/bin"; '
    "if command -v slotbus >/dev/null; then exec slotbus agent; fi; "
    'echo "slotbus is not installed for $python or on the PATH there; '
    'set SLOTBUS_REMOTE_PROGRAM to its path" >&2; exit 127'
)
REMOTE_COMMAND = f"exec sh -c '{_FIND_AGENT}'"

# ssh must stay in the terminal's process group to ask for a password, and must outlive the
# signals that are sent to that group, to carry them to the job.
_DEAF = ("/bin/sh", "-c", 'trap "" INT QUIT TERM USR1 USR2; exec "$@"', "slotbus")
_OPTIONS = (
    "ConnectTimeout=15",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
    "ClearAllForwardings=yes",
)
# A ProxyCommand puts the host's name in a shell's line.
_HOST = re.compile(r"[\w:][\w.:-]*", re.ASCII)


def is_host_name(text: str) -> bool:
    return _HOST.fullmatch(text) is not None


class Ssh:
    def __init__(self, *, may_ask: bool) -> None:
        settings = ClientSettings.load()
        try:
            self._words = shlex.split(settings.ssh) or ["ssh"]
        except ValueError as error:
            raise ConfigError(f"SLOTBUS_SSH is not a command line: {error}") from None
        self._options = _OPTIONS if may_ask else (*_OPTIONS, "BatchMode=yes")
        if "\n" in settings.remote_program:
            raise ConfigError("SLOTBUS_REMOTE_PROGRAM must be one path")
        self.preamble = f"{settings.remote_program}\n{sys.executable}\n"

    def command(self, host: str) -> list[str]:
        """The user's own options come first, and so win."""
        if not is_host_name(host):
            raise ConfigError(f"{host!r} is not a host name; {ADDRESS_HINT}")
        if not shutil.which(self._words[0]):
            raise ConfigError(f"there is no {self._words[0]!r} here; install it or set SLOTBUS_SSH")
        options = [word for option in self._options for word in ("-o", option)]
        return [*_DEAF, *self._words, "-T", *options, "--", host, REMOTE_COMMAND]
