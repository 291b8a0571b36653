"""Runs a chat template as transformers does, in Jinja's sandbox, and finds out its habits."""

import json
import os
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from launcher.data.readers.records import BadRow
from launcher.data.tokenizer import Tokenizer
from launcher.errors import UserError

Message = dict[str, Any]

# Texts that no template holds.
SYSTEM, QUESTION, ANSWER, THOUGHT = (f"Zq{name}Probe" for name in ("Sys", "Ask", "Say", "Why"))
# What a special token looks like, even when this tokenizer does not know it.
TOKEN_SHAPE = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
THINK_OPENING, THINK_CLOSING = "<think>\n", "\n</think>\n\n"


class _GenerationTag(jinja2.ext.Extension):
    """Accepts {% generation %}. We find the answers ourselves, in templates without it too."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": datetime.now().strftime,
    }
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"tokenizer.chat_template, line {error.lineno}: {error.message}") from None


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - these are not paths


def say(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, enable_thinking: bool | None) -> None:
        sources = tokenizer.chat_templates
        if "default" not in sources:
            raise UserError(
                "tokenizer.chat_template: this tokenizer has no chat template, as is usual for a "
                "base model. Give a Jinja file, or take the instruct model's tokenizer.path."
            )
        self.plain = _compile(sources["default"])
        self.for_tools = _compile(sources["tool_use"]) if "tool_use" in sources else self.plain
        self.variables: dict[str, Any] = {"add_generation_prompt": False, "documents": None}
        self.variables |= tokenizer.special_tokens
        self.has_think_block = re.search("</?think>", sources["default"]) is not None
        if enable_thinking is not None:
            if not self.has_think_block:
                raise UserError(
                    "dataset.enable_thinking: the chat template has no <think> block. "
                    "Leave it at none, or give another tokenizer.chat_template."
                )
            self.variables["enable_thinking"] = enable_thinking
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        # Most have the usual shape, and there can be thousands of them.
        unusual = [text for text in added if text.strip() and not re.fullmatch(TOKEN_SHAPE, text)]
        shapes = [*map(re.escape, sorted(unusual, key=len, reverse=True)), TOKEN_SHAPE]
        self.token = re.compile(rf"\s*(?:{'|'.join(shapes)})")
        self._probe(tokenizer.special_tokens.get("eos_token"))

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        template = self.for_tools if tools else self.plain
        try:
            return template.render(messages=messages, tools=tools or None, **self.variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template refuses it: {str(error).rstrip('.')}") from None

    def end_of_turn_length(self, following: str) -> int:
        """How much of the text that follows an answer is trained with it."""
        if self.ending and (found := self.ending.match(following)):
            return found.end()
        # Some templates end the last answer, or a tool call, with another token.
        found = self.token.match(following) if self.ends_with_token else None
        return found.end() if found else 0

    def _probe(self, eos: str | None) -> None:
        question, answer = say("user", QUESTION), say("assistant", ANSWER)
        try:
            one_round = self.render([question, answer])
        except BadRow as problem:
            raise UserError(
                f"tokenizer.chat_template: given a question and an answer, {problem}."
            ) from None
        if QUESTION not in one_round or ANSWER not in one_round:
            raise UserError("tokenizer.chat_template: it does not show the turns' content.")
        after_last = one_round.rpartition(ANSWER)[2]
        after_first = self._try([question, answer] * 2).partition(ANSWER)[2] or after_last
        self.ends_with_token = self.token.match(after_last) is not None
        ending = self._ending(after_last[: shared_start(after_first, after_last)], eos)
        self.ending = re.compile(r"\s*" + re.escape(ending)) if ending else None

        self.has_system = SYSTEM in self._try([say("system", SYSTEM), question, answer])
        self.keeps_spaces = f"\t{ANSWER}" in self._try([question, say("assistant", f"\t{ANSWER}")])
        thinking = say("assistant", ANSWER, reasoning_content=THOUGHT, thinking=THOUGHT)
        with_thought = self._try([question, thinking])
        self.shows_thoughts = THOUGHT in with_thought
        block = re.search(rf"(<think>\s*){THOUGHT}(\s*</think>\s*){ANSWER}", with_thought)
        self.think_tags = block.groups() if block else (THINK_OPENING, THINK_CLOSING)

    def _ending(self, after_every_answer: str, eos: str | None) -> str:
        """The first token, or all up to the end token where more than one closes an answer."""
        ends = [0]
        while found := self.token.match(after_every_answer, ends[-1]):
            ends.append(found.end())
            if found[0].strip() == eos:
                # With a line break before it, the end token closes the text, not the turn.
                if len(ends) == 2 or found[0] == eos:
                    return after_every_answer[: ends[-1]].strip()
                break
        if len(ends) > 1:
            return after_every_answer[: ends[1]].strip()
        return "" if self.ends_with_token else after_every_answer.strip()

    def _try(self, messages: list[Message]) -> str:
        with suppress(BadRow):
            return self.render(messages)
        return ""
