"""How to record expert load."""

from audit_lib.measure.captures import Capture
from audit_lib.measure.experts.result import say
from audit_lib.model.flags import flag_words
from audit_lib.model.recipes import expert_recorder
from audit_lib.model.settings import ServerSettings
from audit_lib.model.shell import shell_command


def recorder_capture(settings: ServerSettings | None, why: str) -> Capture:
    """The calls are guarded by a check of the server's settings, since a wrong one is fatal."""
    edit = expert_recorder(settings or ServerSettings({}))
    needs = "\n# ".join([shell_command(flag_words(edit.set_flags), edit.set_env), *edit.notes])
    command = f"""\
# {say("capture.launch", needs=needs)}
# {say("capture.guard")}
# {say("capture.dump")}
(
  URL=http://127.0.0.1:30000
  AUTH="Authorization: Bearer ${{SGLANG_ADMIN_API_KEY:-$SGLANG_API_KEY}}"
  post() {{ curl -fsS -X POST -H "$AUTH" "$URL/$1_expert_distribution_record"; }}
  INFO=$(curl -fsS -H "Authorization: Bearer $SGLANG_API_KEY" $URL/get_server_info) &&
    echo "$INFO" | grep -Eq '"expert_distribution_recorder_mode": ?"' &&
    ! echo "$INFO" | grep -Eq '"enable_eplb": ?true' &&
    post start && trap 'post stop && post dump' EXIT && sleep 60
)"""
    return Capture(say("capture.what"), why, command)
