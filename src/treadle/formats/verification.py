"""What the two checks of an export share."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest

from treadle.errors import InputError
from treadle.text.chat import prompt_ids
from treadle.text.tokenizer import Tokenizer

# The text that both runtimes tokenize and score, unless the user gives one.
SAMPLE_TEXT = """\
The mill stood at the bend of the river, where the water ran fastest in the spring. For many years \
it had ground the corn of three villages, and the family who kept it were known to everybody. \
When the old man died, his daughter did not sell the place, as her neighbours had expected. She \
mended the wheel, bought two looms, and began to weave.

"You'll never make it pay," said her brother. "There isn't a market within twenty miles."

"Then I shall have to walk twenty-one," she said, and went back to her work.

By the end of the first winter she had sold 148 yards of cloth, at 3.75 a yard, and owed nothing \
to anyone. It was not a great deal, but it was more than the mill had earned in any year since \
1887. People who had laughed at her came to ask whether she would take their children on, and she \
told them all the same thing: that the work was slow, that it was hard on the eyes, and that she \
could not imagine doing anything else.

def count_words(lines):
    counts = {}
    for line in lines:
        for word in line.split():
            counts[word] = counts.get(word, 0) + 1
    return counts

Die Weberin öffnete früh die Tür. L'été fut très sec, et la rivière baissa. ¿Quién compró el paño?
Мельница стояла у реки. 水車は川のそばにあった。她每天都在织布。 물레방아 🧵\tनदी النهر
"""


_TURNS = (
    {"role": "user", "content": "Where does the river run?"},
    {"role": "assistant", "content": "Past the mill,\nand on to the sea."},
    {"role": "user", "content": "Und wer öffnet die Tür um 7?"},
)
_SYSTEM = {"role": "system", "content": "Answer in few words."}


def sample_chats(tokenizer: Tokenizer) -> list[list[dict[str, str]]]:
    """A question alone, and longer chats, as far as the tokenizer's own template takes them."""
    if not tokenizer.chat_template:
        return []
    taken = []
    for chat in ([_TURNS[0]], [*_TURNS], [_SYSTEM, *_TURNS]):
        with suppress(InputError):
            if prompt_ids(tokenizer, chat):
                taken.append(chat)
    return taken


@dataclass
class Verification:
    """The outcome of loading an export in the program that it is meant for."""

    runtime: str | None
    """The program that ran it, or None if that is not installed."""
    figures: dict[str, float] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool | None:
        """None if the program is missing, and the checks without it found nothing."""
        return False if self.problems else True if self.runtime else None

    def record(self, finding: str, *, fine: bool = True) -> None:
        (self.findings if fine else self.problems).append(finding)

    def compare_tokens(self, what: str, ours: list[int], theirs: list[int]) -> None:
        pairs = enumerate(zip_longest(ours, theirs))
        if (first := next((at for at, (one, other) in pairs if one != other), None)) is None:
            self.record(f"{self.runtime} gives {what} the same {len(ours):,} tokens.")
        else:
            self.record(
                f"{self.runtime} tokenizes {what} differently from token {first} on: "
                f"{theirs[first : first + 5]} where treadle has {ours[first : first + 5]}.",
                fine=False,
            )
