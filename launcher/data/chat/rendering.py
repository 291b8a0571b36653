"""A conversation as the template's text, with what is trained and what is a turn's own text."""

import re
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from launcher.data.chat.answers import Answer, AnswerFinder
from launcher.data.chat.conversation import Conversation
from launcher.data.chat.locating import RenderedMessages, unused_character
from launcher.data.chat.messages import in_first_spelling, with_system_placed
from launcher.data.chat.omissions import check_nothing_is_lost, details_of, unshown
from launcher.data.chat.stops import Stops
from launcher.data.chat.template import THINK, ChatTemplate, shared_end
from launcher.data.chat.thinking import ThinkBlock
from launcher.data.chat.tools import (
    with_tools_as_text,
)
from launcher.data.chat.turns import LEADING_THOUGHT, Turn
from launcher.data.chat.wrapping import Wrapping
from launcher.data.readers.records import BadRow, check_unicode
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions

TEMPLATE_TEXT = -1
# What a character is, as bits. An added stop token is a label, but no input where text follows it.
TRAINED, IN_CALL, ADDED_STOP = 1, 2, 4
WRITTEN_CALL = re.compile(r"<tool_call>.*?(</tool_call>|\Z)", re.DOTALL)


@dataclass
class Rendered:
    text: str
    # For each character: its bits, and the turn whose text it is, or TEMPLATE_TEXT.
    kind: np.ndarray
    turn: np.ndarray
    # The stop tokens that are trained.
    stops: set[str] = field(default_factory=set)
    # What was done to the row, by the names in `launcher.data.tokenizing.notes`.
    events: set[str] = field(default_factory=set)
    # Fields that the template does not show.
    unused: list[str] = field(default_factory=list)
    # The text before the first answer that is trained.
    prompt: str = ""
    # No template has said whether it starts with BOS, so the tokenizer does.
    is_bare: bool = False

    def splice(self, start: int, end: int, text: str, kind: int) -> None:
        self.text = self.text[:start] + text + self.text[end:]
        self.kind, self.turn = (
            np.concatenate([values[:start], np.full(len(text), filler, values.dtype), values[end:]])
            for values, filler in ((self.kind, kind), (self.turn, TEMPLATE_TEXT))
        )


class Renderer:
    def __init__(self, template: ChatTemplate, options: DatasetOptions) -> None:
        self.template = template
        self.enable_thinking = options.enable_thinking
        self.tools_as_text = options.tools_as_text
        if self.enable_thinking is not None and not template.has_think_block:
            raise UserError(
                "dataset.enable_thinking: the chat template has no <think> block. "
                "Leave it at none, or give another tokenizer.chat_template."
            )
        self.stops, self.think = Stops(template), ThinkBlock(template)
        self.finder = AnswerFinder(template, self.stops, self.think)
        is_as_now = options.is_read_as_now
        self.wrapping = Wrapping(template, options.use_chat_template) if is_as_now else None

    def render(self, conversation: Conversation) -> Rendered:
        if self.wrapping is None:
            return self._in_template(conversation)
        if self.wrapping.is_plain(conversation):
            return self._as_written(conversation, self.wrapping)
        turns = self.wrapping.without_own_markers(conversation.turns, self.stops)
        return self._in_template(replace(conversation, turns=turns))

    def _as_written(self, conversation: Conversation, wrapping: Wrapping) -> Rendered:
        """The prompt, the answer and one end token, with nothing between them."""
        if self.enable_thinking is not None:
            raise BadRow("is not put in the chat template, so dataset.enable_thinking cannot apply")
        question, answer = conversation.turns[-2:]
        is_wrapped = wrapping.is_wrapped(question.text, answer.text)
        prompt = wrapping.with_bos(question.text) if is_wrapped else question.text
        written = self.stops.at_end_of(answer.text)
        stop = written or (self.stops.of_answer if is_wrapped else self.stops.eos)
        body = answer.text.rstrip().removesuffix(stop) if written else answer.text
        text, end = prompt + body + stop, len(prompt + body)
        kind, turn = np.zeros(len(text), np.uint8), np.full(len(text), TEMPLATE_TEXT, np.int32)
        kind[len(prompt) :], turn[:end] = TRAINED, 0
        if is_wrapped:
            # So that a cut shortens the longest turn, and spares the markers.
            markers = list(self.template.token.finditer(prompt))
            for number, marker in enumerate(markers, start=1):
                turn[marker.start() : marker.end()], turn[marker.end() : end] = (
                    TEMPLATE_TEXT,
                    number,
                )
            for bridge in wrapping.bridge.finditer(prompt):
                turn[bridge.start() : bridge.end()] = TEMPLATE_TEXT
        rendered = Rendered(text, kind, turn, {stop}, prompt=prompt, is_bare=not is_wrapped)
        if answer.untrained:
            _leave_ranges_untrained(rendered, answer, len(prompt), end)
        rendered.unused = [path for _, path in details_of(conversation.turns)]
        rendered.unused += [f"chat_template_kwargs.{key}" for key in conversation.variables]
        return rendered

    def _in_template(self, conversation: Conversation) -> Rendered:
        details = list(details_of(conversation.turns))
        if self.tools_as_text:
            conversation = with_tools_as_text(conversation)
        mode = self.enable_thinking
        if mode is None:
            mode = conversation.variables.get("enable_thinking")
        turns = with_system_placed(conversation.turns, self.template)
        merged = len(turns) < len(conversation.turns)
        turns = [self._with_thought_apart(turn, mode) for turn in turns]
        # Hides the <think> tags inside an answer from a template that would cut at them.
        shield, shielded = "<", turns
        tags = self.think.tags[:2] if self.think.is_used else ()
        if any(tag in turn.text for turn in turns for tag in tags):
            shield = unused_character(repr(conversation) + "".join(turn.text for turn in turns))
            hide = partial(self.think.first_character_of_tag.sub, shield)
            shielded = [
                replace(turn, text=hide(turn.text)) if turn.role == "assistant" else turn
                for turn in turns
            ]
        variables = conversation.variables | self.template.thinking(mode)
        tools = conversation.tools
        lay_out = partial(RenderedMessages, self.template, tools=tools, variables=variables)
        whole = in_first_spelling(lay_out, shielded, tools, self.template)
        check_nothing_is_lost(whole, turns)

        size = len(whole.text)
        text = check_unicode(whole.text) if details else whole.text
        turn_type = np.min_scalar_type(-len(turns))
        rendered = Rendered(text, np.zeros(size, np.uint8), np.full(size, TEMPLATE_TEXT, turn_type))
        for place, (start, end) in whole.texts.items():
            rendered.turn[start:end] = place
        # From the end, so that what is put in moves no answer that is still to come.
        prompt_end = 0
        for place, answer in reversed(self.finder.find(whole).items()):
            before = len(rendered.text)
            self._label(rendered, whole, turns, place, answer)
            start = self._put_thought(rendered, answer, turns[place], mode)
            prompt_end = start if turns[place].trained else prompt_end + len(rendered.text) - before
        if shield != "<":
            rendered.text = rendered.text.replace(shield, "<")
        rendered.prompt = rendered.text[:prompt_end]

        hidden = unshown(whole, {detail for detail, _ in details})
        rendered.unused = [path for detail, path in details if detail in hidden]
        if conversation.variables.get("enable_thinking", mode) != mode:
            rendered.unused.append("chat_template_kwargs.enable_thinking")
        if merged:
            rendered.events.add("system_merged")
        return rendered

    def _with_thought_apart(self, turn: Turn, mode: bool | None) -> Turn:
        if turn.role != "assistant":
            return turn
        text, thought = turn.text, turn.thought.strip("\r\n") if turn.thought.strip() else ""
        if self.template.has_think_block or mode is False:
            if inline := LEADING_THOUGHT.match(text) or self.think.inline.match(text):
                text, written = text[inline.end() :], inline[1].strip("\r\n")
                if written.strip() and thought and written != thought:
                    problem = "has one thought inline and another in reasoning_content"
                    raise BadRow(problem, turn.origin)
                thought = thought or (written if written.strip() else "")
            text, thought = text.lstrip("\r\n"), "" if mode is False else thought
        elif thought and not (
            self.template.shows_thoughts or (turn.calls and self.template.shows_thoughts_of_calls)
        ):
            text, thought = f"{THINK.opening}{thought}{THINK.closing}{text}", ""
        if thought and any(start > len(text) + 2 for start, _ in turn.untrained):
            raise BadRow(
                "a thought cannot be left untrained by itself. Mark its whole turn", turn.origin
            )
        if (text, thought) == (turn.text, turn.thought):
            return turn
        return replace(turn, text=text, thought=thought)

    def _label(
        self,
        rendered: Rendered,
        whole: RenderedMessages,
        turns: list[Turn],
        place: int,
        answer: Answer,
    ) -> None:
        turn, text = turns[place], whole.text
        shown = answer.with_thought or text[answer.body : answer.end]
        if not self.think.is_used and turn.thought.strip() not in shown:
            raise BadRow("the chat template leaves out this turn's thought", turn.origin)
        if not turn.trained:
            return
        goes_on = place + 1 < len(turns) and turns[place + 1].role == "assistant"
        ending = self.stops.ending(text, answer.end, bool(turn.calls), goes_on, answer.closed_by)
        rendered.kind[answer.start : ending.end] = TRAINED
        text_start, text_end = whole.texts.get(place, (answer.body, answer.body))
        if not answer.body <= text_start <= text_end <= answer.end:
            raise BadRow(
                "the chat template puts this turn's text outside the assistant's answer",
                turn.origin,
            )
        in_call = IN_CALL if turn.calls or "function_calls" in turn.details else 0
        if in_call:
            call_start = text_end if text[text_end : answer.end].strip() else answer.body
            rendered.kind[call_start : ending.end] |= IN_CALL
        for call in WRITTEN_CALL.finditer(text, text_start, text_end):
            rendered.kind[call.start() : call.end()] |= IN_CALL
        if turn.untrained:
            _leave_ranges_untrained(rendered, turn, text_start, text_end)
        if "tool_responses" in turn.details and "tool_responses" in self.template.fields:
            # Gemma 4 takes the replies inside the turn that called for them.
            stop = self.stops.of_call
            called = text.find(stop, answer.body, ending.end)
            if called < 0:
                problem = (
                    "the chat template shows these tool replies in such a way that they cannot "
                    "be masked"
                )
                raise BadRow(problem, f"{turn.origin}.tool_responses")
            rendered.stops.add(stop)
            has_text = text_start > called
            rendered.kind[called + len(stop) : text_start if has_text else ending.end] = 0
            if not has_text:
                return
        if ending.is_missing:
            rendered.splice(ending.end, ending.end, ending.stop, TRAINED | ADDED_STOP | in_call)
        if ending.stop:
            rendered.stops.add(ending.stop)

    def _put_thought(
        self, rendered: Rendered, answer: Answer, turn: Turn, mode: bool | None
    ) -> int:
        """Returns the place from which the model writes."""
        kind, given = TRAINED if turn.trained else 0, 0
        if self.template.has_think_block:
            block, given = self.think.for_answer(turn.thought, mode, answer.prefills)
            rendered.splice(answer.block, answer.body, block, kind)
            if given:
                rendered.kind[answer.start : answer.block + given] = 0
        elif answer.with_thought:
            kept = shared_end(answer.with_thought, rendered.text[answer.body : answer.end])
            thought = answer.with_thought[: len(answer.with_thought) - kept]
            rendered.splice(answer.body, answer.end - kept, thought, kind)
        return answer.block + given if given else answer.start


def _leave_ranges_untrained(rendered: Rendered, turn: Turn, start: int, end: int) -> None:
    if end - start != len(turn.text.strip()):
        problem = "the chat template rewrites this text, so parts of it cannot be left untrained"
        raise BadRow(problem, turn.origin)
    text_end = end + len(turn.text) - len(turn.text.rstrip())
    for first, last in turn.untrained:
        span = slice(max(start, text_end - first), max(start, min(end, text_end - last)))
        # As the template's own text, it is not cut out of the middle of the answer.
        rendered.kind[span], rendered.turn[span] = 0, TEMPLATE_TEXT
