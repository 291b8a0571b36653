"""A limit on `${...}`. OmegaConf caches none, so a few nested ones can take years to resolve."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from omegaconf import Container, Node, base

from launcher.errors import UserError

MOST_INTERPOLATIONS = 5000
# Each look-up parses its text again, which takes most of its time.
_parse_once = lru_cache(MOST_INTERPOLATIONS)(base.parse)


class _LimitReached(BaseException):
    """Not an Exception, because OmegaConf catches those and goes on."""


@contextmanager
def limited_interpolation() -> Iterator[None]:
    plain, plain_parse = Container.resolve_parse_tree, base.parse
    count, outermost_key = 0, ""

    def counted(container: Container, parse_tree: Any, node: Node, **details: Any) -> Any:
        nonlocal count, outermost_key
        count += 1
        try:
            if count > MOST_INTERPOLATIONS:
                raise _LimitReached
            return plain(container, parse_tree, node, **details)
        except _LimitReached:
            outermost_key = node._get_full_key(None)
            raise

    Container.resolve_parse_tree = counted  # type: ignore[method-assign, assignment]
    base.parse = _parse_once
    try:
        yield
    except _LimitReached:
        raise UserError(
            f"{outermost_key}: resolving the config takes more than {MOST_INTERPOLATIONS:,} "
            "look-ups of ${...}, which is the limit. Nest fewer of them"
        ) from None
    finally:
        base.parse = plain_parse
        Container.resolve_parse_tree = plain  # type: ignore[method-assign]
