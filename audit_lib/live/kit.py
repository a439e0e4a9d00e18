"""A script with which a customer who allows no access captures the evidence themselves."""

import re
import shlex
import textwrap
from pathlib import Path

from audit_lib.measure.measurements import Measurements
from audit_lib.model.flags import FlagValue, flag_words, flags_of
from audit_lib.model.recipes import Edit, expert_recorder
from audit_lib.model.releases import Era
from audit_lib.model.settings import ServerSettings
from audit_lib.model.shape import ModelShape
from audit_lib.model.shell import shell_command, variables_in
from audit_lib.words import Words

WORDS = Words(__file__)

_NVTX = "SGLANG_ENABLE_NVTX_FORWARD=1 SGLANG_ENABLE_NVTX_SCHEDULER=1 \\\n    "
_SERVER = 'python3 -m sglang.launch_server "${YOUR_LAUNCH_FLAGS[@]}"'


def capture_kit(measured: Measurements) -> str:
    """Bash, with this deployment's launch flags in its release's spelling, and its hot kernels."""
    setup, release = measured.setup, measured.setup.release
    settings = setup.servers[0].typed if setup.servers else None
    settings = settings or ServerSettings({})
    added: dict[str, FlagValue] = {"--enable-metrics": True}
    if release.era >= Era.V1:
        added["--admin-api-key"] = "a secret, for which the script has a variable"
    ncu = measured.kernels.ncu_capture if measured.kernels else None
    no_kernels = f"echo {shlex.quote(WORDS('kit.no_kernels'))}; exit 1"
    launch_under_ncu = ncu.command.partition("\n#")[0] if ncu else no_kernels
    unknown = WORDS("kit.no_flags", known=settings.args)
    values = {
        "NAME": measured.variant.name,
        "URL": shlex.quote(f"http://127.0.0.1:{settings.positive('port') or 30000}"),
        "RELEASE": " ".join(f"{release.note} {unknown}".split()),
        "LAUNCH": _launch(settings, added),
        "RECORDER": _with_recorder(settings, setup.model),
        "NVTX": _NVTX * (release.era >= Era.V1),
        "NCU": textwrap.indent(launch_under_ncu, "    "),
    }
    template = Path(__file__).with_name("kit.sh").read_text(encoding="utf-8")
    return re.sub(r"@([A-Z]+)@", lambda found: values[found[1]], template)


def _launch(settings: ServerSettings, added: dict[str, FlagValue]) -> str:
    """Lines that set the server's variables, and put its flags in an array."""
    exports = [f"export {shell_command([], {name: value})}" for name, value in settings.env.items()]
    flags = shell_command(flag_words(flags_of(settings.args) | added))
    lines = [*exports, f'YOUR_LAUNCH_FLAGS=({flags} "${{@:2}}")']
    needed = [
        name for name in variables_in(" ".join([*exports, flags])) if name not in settings.env
    ]
    checks = [f': "${{{name}:?is not in this script, so set it first}}"' for name in needed]
    return "\n    ".join([*checks, *lines])


def _with_recorder(settings: ServerSettings, model: ModelShape | None) -> str:
    """A dense model cannot start with the recorder."""
    edit = Edit(settings.role) if model and not model.is_moe else expert_recorder(settings)
    notes = [f"echo {shlex.quote(note)} >&2" for note in edit.notes]
    words = [shell_command([], edit.set_env), _SERVER, shell_command(flag_words(edit.set_flags))]
    return "\n    ".join([*notes, " ".join(filter(None, words))])
