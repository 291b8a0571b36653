"""The default way to shorten a sample: turns spend the length in order."""

import numpy as np


def share_budget(prompt: int, answer: int, budget: int) -> tuple[int, int]:
    """How many tokens a prompt and its answer keep."""
    if 2 * answer < budget:
        cap = budget
    elif 2 * prompt < budget:
        cap = budget - prompt
    else:
        cap = budget * answer // (prompt + answer)
    answer = min(answer, cap)
    return min(prompt, budget - answer), answer


def tokens_to_keep(trained: np.ndarray, turn: np.ndarray, budget: int) -> np.ndarray:
    """A mask. `turn` numbers the message whose text a token is; the template's own are below 0."""
    keep = np.zeros(len(trained), bool)
    edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).tolist()
    start = 0
    for answer_start, answer_end in zip(edges[::2], edges[1::2], strict=True):
        room = budget - start
        if answer_end <= budget:
            keep[start:answer_end] = True
            start = answer_end
            continue
        depth = _depth_in_text(turn[start:answer_start])
        prompt, answer = share_budget(len(depth), answer_end - answer_start, room)
        # Role headers stay, and so does the first token of each text.
        prompt = max(prompt, int((depth <= 0).sum()))
        answer = min(answer, room - prompt)
        if answer > 0:
            # The longest text loses its end first, so a long system prompt spares the question.
            shallow = np.flatnonzero(depth < prompt)
            keep[start + shallow[np.argsort(depth[shallow], kind="stable")[:prompt]]] = True
            keep[answer_start : answer_start + answer] = True
        return keep
    keep[:budget] = True
    return keep


def _depth_in_text(turn: np.ndarray) -> np.ndarray:
    depth = np.full(len(turn), -1, np.int32)
    for number in np.unique(turn[turn >= 0]):
        inside = turn == number
        depth[inside] = np.arange(inside.sum(), dtype=np.int32)
    return depth


def without_broken_units(keep: np.ndarray, continues: np.ndarray) -> np.ndarray:
    """Gives up all of a character or call that `keep` holds a part of.

    `continues` says of each token whether it belongs with the one before it.
    """
    # One token past the last that is kept shows whether that one's unit is whole.
    near = slice(int(np.flatnonzero(keep).max(initial=0)) + 2)
    unit = np.cumsum(~continues[near], dtype=np.int32)
    is_broken = np.zeros(len(unit) + 1, bool)
    is_broken[unit[~keep[near]]] = True
    whole = keep.copy()
    whole[near] &= ~is_broken[unit]
    return whole
