"""Running a chat template, which is a stranger's program, with bounded time and memory."""

import datetime
import functools
import json
import re
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from treadle.errors import InputError
from treadle.text.messages import ChatRefused

MAX_TEMPLATE_CHARACTERS = 200_000
TODAY = datetime.datetime(2024, 7, 26)
"""What a template takes for today, so that rows do not change overnight. Llama 3 falls back on
the same date."""

# Work is counted in characters. A rendering may do a fixed amount, and more for a long chat.
_BASE_WORK = 10_000_000
_WORK_PER_CHARACTER = 30
_STEP = 50
_work_left: ContextVar[int] = ContextVar("work_left")
# These can build far more than they are given, so they pay beforehand.
_PADDING = {
    "center",
    "ljust",
    "rjust",
    "zfill",
    "expandtabs",
    "to_bytes",
    "batch",
    "slice",
    "round",
}
_REPEATING = {"replace", "join", "indent", "tojson", "translate", "wordwrap"}
_FORMATTING = {"format", "format_map"}


class ChatTemplate:
    """A template with the settings and helpers that transformers gives it."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(
                f"The chat template is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} "
                "characters. Replace it in the model's folder."
            )
        sandbox = _Sandbox()
        try:
            tree = _Metering().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise InputError(f"The model's chat template is not valid Jinja: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        size = _size([messages, variables], 1 << 40)
        _work_left.set(_BASE_WORK + (_WORK_PER_CHARACTER + min(len(messages), 1000)) * size)
        try:
            return self._template.render(
                {"tools": None, "documents": None} | variables, messages=messages
            )
        except InputError:
            raise
        except Exception as error:  # A template can fail as any Python expression can.
            raise ChatRefused(
                f"The model's chat template fails on this chat ({type(error).__name__}: {error}). "
                "Mend it, or name another with `chat_template`."
            ) from error


def _size(value: Any, enough: int) -> int:
    """Roughly the length of `value` as text. Counting stops at `enough`."""
    total, pending = 0, [value]
    while pending and total <= enough:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, int):
            total += item.bit_length() ** 2 // 64  # Arithmetic on long numbers is quadratic.
        elif isinstance(
            item, list | tuple | dict | set | range | KeysView | ValuesView | ItemsView
        ):
            total += 8 * len(item)
            pending.extend(item.items() if isinstance(item, dict) else item)
    return total


def _spend(work: int) -> None:
    left = _work_left.get() - _STEP - work
    if left < 0:
        raise InputError(
            "The model's chat template passes the limit on time and memory. Replace "
            "chat_template.jinja, or chat_template in tokenizer_config.json, in the model's folder."
        )
    _work_left.set(left)


def _paid(value: Any) -> Any:
    _spend(_size(value, _work_left.get()))
    return value


def _paid_steps(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(0)
        yield item


def _prepay(name: str, operands: Sequence[Any]) -> None:
    """Pay for the most that an operation could build from its operands."""
    left = _work_left.get()
    sizes = sorted(_size(operand, left) for operand in operands)
    number = max((abs(operand) for operand in operands if isinstance(operand, int)), default=0)
    work = sum(sizes)
    if name in _PADDING or name in _REPEATING or name == "*":
        work += number * (1 + work)
    if name in _REPEATING and len(sizes) > 1:
        work += sizes[-1] * sizes[-2] // 16
    if name in _FORMATTING and isinstance(operands[0], str):
        fields = operands[0].count("{") + operands[0].count("%")
        # A field's width is in the format, or is one of the other operands.
        widths = re.findall(r"\d+", str(operands) if work < left else "")
        stated = re.search(r"[%:][^ }]{0,4}(\d{3}|\*|\{)", operands[0])
        work += fields * (work + (max((int(w[:20]) for w in widths), default=0) if stated else 0))
    _spend(work)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def metered(*arguments: Any, **options: Any) -> Any:
        if name == "join":
            arguments = tuple(list(a) if isinstance(a, Iterator) else a for a in arguments)
        if name not in ("length", "count"):
            _prepay(name, [*arguments, *options.values()])
        return function(*arguments, **options)

    return metered


class _Metering(NodeTransformer):
    """Makes loops pay for each step, and expressions for what they build or print."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("paid_steps", node.iter)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("paid", child) for child in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _through("paid", node)

    visit_List = visit_Tuple = visit_Dict = visit_Concat


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """Some templates mark their replies with {% generation %}. The tag prints nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        filters = {**self.filters, "tojson": _to_json}
        self.filters = {name: _metered_filter(name, function) for name, function in filters.items()}
        # A filter that takes the context is never evaluated while the template is compiled.
        self.filters["paid"] = jinja2.pass_context(lambda _, value: _paid(value))
        self.filters["paid_steps"] = jinja2.pass_context(lambda _, items: _paid_steps(items))
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": _today}

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _spend((left.bit_length() * right) ** 2)
        _prepay("format" if operator == "%" else operator, [left, right])
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        arguments = tuple(list(a) if isinstance(a, Iterator) else a for a in arguments)
        given = [value for key, value in options.items() if not key.startswith("_")]
        operands = [getattr(method, "__self__", None), *arguments, *given]
        _prepay(str(getattr(method, "__name__", "")), operands)
        return super().call(context, function, *arguments, **options)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _today(date_format: str) -> str:
    return TODAY.strftime(date_format)


def _refuse(message: str) -> NoReturn:
    raise ChatRefused(f"The model's chat template refuses this chat: {message}")
