"""What has been tried. It is saved after each trial, so that an interrupt loses at most one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from audit_lib import units
from audit_lib.errors import AuditError
from audit_lib.files import write_whole
from audit_lib.model.flags import flag_words
from audit_lib.words import Words
from audit_lib.workspace import FORMAT, read_stored

WORDS = Words(__file__)

Decision = Literal["baseline", "kept", "rejected", "failed"]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One start of the server. `name` is also its folder, and `constraint` its own verdict.

    Savings are shares of the cost per token of `based_on`: low, expected and high.
    """

    name: str
    decision: Decision
    reason: str = ""
    seconds: float = 0
    based_on: str | None = None
    item: str | None = None
    set_flags: dict[str, Any] = field(default_factory=dict)
    remove_flags: list[str] = field(default_factory=list)
    set_env: dict[str, str] = field(default_factory=dict)
    constraint: str | None = None
    tokens_per_s: float | None = None
    repeats: int | None = None
    predicted: list[float] | None = None
    measured: list[float | None] | None = None
    proof: str | None = None

    @property
    def change(self) -> str:
        removed = [f"without {flag}" for flag in self.remove_flags]
        variables = [f"{name}={value}" for name, value in self.set_env.items()]
        return " ".join([*variables, *flag_words(self.set_flags), *removed])


@dataclass(frozen=True)
class Tuning:
    """`command` launches the best server found, and `left` are items that tune may not try."""

    folder: Path
    trials: tuple[Trial, ...]
    command: str = ""
    overall: str = ""
    stopped: str = ""
    left: tuple[str, ...] = ()

    @property
    def kept(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.decision == "kept"]

    def summary(self) -> str:
        baseline, *tried = self.trials
        lines = [
            WORDS(
                "summary.baseline",
                rate=units.number(baseline.tokens_per_s),
                constraint=baseline.constraint,
            )
        ]
        for trial in tried:
            lines.append(f"{trial.name} ({trial.change}): {trial.decision}. {trial.reason}")
        lines.append(
            WORDS("summary.kept", kept=len(self.kept), tried=len(tried), overall=self.overall)
        )
        lines.append(self.stopped)
        if self.left:
            lines.append(WORDS("summary.left", titles="; ".join(self.left)))
        lines.append(WORDS("summary.command", command=self.command))
        lines.append(WORDS("summary.report", params=self.folder / "params.yaml"))
        return "\n".join(line.strip() for line in lines)

    def save(self) -> None:
        stored = {"format": FORMAT} | asdict(self)
        del stored["folder"]
        write_whole(self.folder / "tune.json", json.dumps(stored, indent=1))


def saved_trials(folder: Path) -> list[Trial]:
    path = folder / "tune.json"
    if not path.exists():
        return []
    try:
        return [Trial(**trial) for trial in read_stored(path)["trials"]]
    except (KeyError, TypeError):
        raise AuditError(f"{path} is damaged. Move its folder away to tune afresh.") from None
