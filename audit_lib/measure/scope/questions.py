"""Sort questions into engineering, which a measurement answers, and research, which none does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from audit_lib.params.scope import Question, Topic
from audit_lib.words import Words

WORDS = Words(__file__)

Kind = Literal["engineering", "research", "unsorted"]

_RESEARCH: tuple[Topic, ...] = ("accuracy", "new_task")


@dataclass(frozen=True)
class SortedQuestion:
    """`open` marks a research question that has not been demonstrated."""

    text: str
    kind: Kind
    topic: Topic | None
    open: bool
    settled_by: str


def sort_question(question: Question) -> SortedQuestion:
    wordings = [*WORDS["wording"].items(), *WORDS["loose_wording"].items()]
    worded = (topic for topic, words in wordings if re.search(words, question.text, re.I))
    topic, shown = question.topic or next(worded, None), question.demonstrated
    if topic is None:
        return SortedQuestion(question.text, "unsorted", None, False, WORDS("questions.unsorted"))
    settled_by = WORDS(f"settled_by.{topic}")
    if topic not in _RESEARCH:
        return SortedQuestion(question.text, "engineering", topic, False, settled_by)
    if shown:
        settled_by = WORDS.first("questions.demonstrated", how=None if shown is True else shown)
    return SortedQuestion(question.text, "research", topic, not shown, settled_by)


def research_gate(questions: Sequence[SortedQuestion]) -> str | None:
    quoted = [f'"{question.text}"' for question in questions if question.open]
    if not quoted:
        return None
    if len(quoted) == 1:
        return WORDS("questions.one_open", question=quoted[0])
    return WORDS("questions.several_open", count=len(quoted), questions=" ".join(quoted))
