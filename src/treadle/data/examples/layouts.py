"""Which column of a file plays which part in a chat."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.errors import InputError
from treadle.recipe.data import COLUMN_KEYS, SourceSpec
from treadle.tables.cells import column_key, find_column, list_columns

# The usual names, best first.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("question", "questions", "instruction", "prompt", "query", "problem", "input")
_ANSWERS = ("answer", "answers", "output", "completion", "response", "solution", "reply")
QUESTION_COLUMNS = (*_QUESTIONS, "user", "q")
ANSWER_COLUMNS = (*_ANSWERS, "assistant", "a")
_CHOSEN, _REJECTED = ("chosen", "chosen_response"), ("rejected", "rejected_response")
_REFERENCES = ("ground_truth", "target")
_CONTEXTS = ("context", "passage")
_SYSTEMS = ("system", "system_prompt", "system_message")
_REASONINGS = ("reasoning", "reasoning_content", "thinking", "thought", "rationale")
_REASONINGS_TOO = ("cot", "complex_cot", "chain_of_thought")
_MARKS = ("label", "kto_tag", "correct", "is_correct", "weight", "train", "masked", "loss_mask")
_MEDIA = ("images", "videos", "audios")


@dataclass(frozen=True)
class Columns:
    """What a table's columns hold. Either `chat` is set, or `question` and any answers."""

    chat: str | None = None
    question: str | None = None
    answer: str | None = None
    """Beside `chat`, it answers a question that the chat ends with."""
    rejected: str | None = None
    """In a pair, the answer that `answer` is preferred to."""
    instruction: str | None = None
    """Goes before the context."""
    context: str | None = None
    """Goes before the question."""
    input: str | None = None
    """Goes after the question."""
    system: str | None = None
    history: str | None = None
    reasoning: str | None = None
    solution: str | None = None
    """The working behind `answer`, and so more of its reasoning."""
    tools: str | None = None
    variables: str | None = None
    media: str | None = None
    marks: tuple[str, ...] = ()
    """These say whether the row, or each of its messages, is to be learned."""

    def parts(self) -> dict[str, str]:
        """The columns by their part."""
        columns = vars(self) | {"marks": ", ".join(self.marks)}
        return {part: column for part, column in columns.items() if column}


def find_layout(columns: Sequence[str], spec: SourceSpec) -> Columns | None:
    named = [name for key in COLUMN_KEYS if (name := getattr(spec, key))]
    taken = [find_column(columns, name) for name in (*named, *(spec.ignore or ()))]

    def pick(name: str | None, *usual: str) -> str | None:
        if name:
            return find_column(columns, name)
        free = [column for column in columns if column not in taken]
        taken.append(find_column(free, *usual))
        return taken[-1]

    names_parts = spec.question or spec.answer or spec.context
    chat = None if names_parts else pick(None, *CHAT_COLUMNS)
    question = None if chat else pick(spec.question, *QUESTION_COLUMNS)
    if spec.kind == "pairs":
        answer, rejected = pick(None, *_CHOSEN), pick(None, *_REJECTED)
        if answer is None or rejected is None:
            return None
    else:
        is_lettered = find_column(columns, "b") is not None  # Then `a` is the first of the choices.
        usual = (name for name in ANSWER_COLUMNS if not (name == "a" and is_lettered))
        is_prompt = spec.kind == "prompts"
        answer, rejected = pick(spec.answer, *usual, *(_REFERENCES if is_prompt else ())), None
        if not chat and (question is None or (answer is None and not is_prompt)):
            return None
    is_instruction = column_key(question or "") == "instruction"
    inputs = ("input", "query", "problem") if is_instruction else ("input",)
    is_final = not spec.answer and column_key(answer or "") in ("answer", "answers")
    return Columns(
        chat=chat,
        question=question,
        answer=answer,
        rejected=rejected,
        instruction=question and pick(None, "instruction"),
        context=question and pick(spec.context, *_CONTEXTS),
        input=question and pick(None, *inputs),
        system=pick(spec.system, *_SYSTEMS),
        history=question and pick(None, "history"),
        reasoning=pick(None, *_REASONINGS, *_REASONINGS_TOO),
        solution=pick(None, "solution") if question and is_final else None,
        tools=pick(None, "tools", "functions"),
        variables=pick(None, "chat_template_kwargs"),
        media=pick(None, *_MEDIA),
        marks=tuple(column for name in _MARKS if (column := pick(None, name))),
    )


def has_pair(columns: Sequence[str], spec: SourceSpec) -> bool:
    return find_layout(columns, spec.model_copy(update={"kind": "pairs"})) is not None


def check_columns(origin: str, columns: Sequence[str], spec: SourceSpec) -> None:
    """Refuse a file that lacks a named column, or in which no layout is found."""
    listed = list_columns(columns)
    for part in COLUMN_KEYS:
        name = getattr(spec, part)
        if name and find_column(columns, name) is None:
            raise InputError(
                f"{origin} has no column '{name}' for the {part}. Its columns are {listed}. "
                f"Name one of them with --{part}, or with the source's `{part}` key in a recipe."
            )
    if find_layout(columns, spec):
        return
    if spec.kind == "pairs":
        raise InputError(f"{origin} needs the columns 'chosen' and 'rejected', and has {listed}.")
    if spec.kind == "prompts":
        raise InputError(
            f"{origin}: cannot tell which column holds the prompts. Its columns are {listed}. "
            "Name it with --question COLUMN (in a recipe, the source's `question` key)."
        )
    if has_pair(columns, spec) and not spec.answer:
        raise InputError(
            f"{origin} holds pairs. Train on them with objective.name=dpo, or on the chosen "
            "answers alone with --answer chosen (in a recipe, the source's `answer` key)."
        )
    raise InputError(
        f"{origin}: cannot tell which columns hold the questions and the answers. Its columns "
        f"are {listed}. Name them with --question COLUMN and --answer COLUMN (in a recipe, the "
        "source's `question` and `answer` keys). If the file has no header row, add one."
    )
