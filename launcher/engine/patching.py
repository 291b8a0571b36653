"""Applies patches from the table, and undoes them."""

import sys
from collections.abc import Iterable, MutableMapping
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple

from launcher.patches import Patch

_ABSENT = object()


class PatchError(RuntimeError):
    """A patch's target is missing, or another patch holds it."""


class _Place(NamedTuple):
    """An attribute of a module or class, or an entry of sys.modules."""

    owner: Any
    name: str

    def read(self) -> Any:
        entries = self.owner if isinstance(self.owner, MutableMapping) else vars(self.owner)
        return entries.get(self.name, _ABSENT)

    def write(self, value: Any) -> None:
        if not isinstance(self.owner, MutableMapping):
            setattr(self.owner, self.name, value)
        elif value is _ABSENT:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


# Patch name to what it replaced.
_applied: dict[str, list[tuple[_Place, Any]]] = {}


def _places(patch: Patch, target: str) -> list[_Place]:
    module_name, _, attribute = target.partition(":")
    if not attribute:
        return [_Place(sys.modules, module_name)]
    *parents, name = attribute.split(".")
    owners: list[Any]
    try:
        if module_name.endswith(".*"):
            prefix = module_name.removesuffix("*")
            owners = [mod for key, mod in sys.modules.items() if mod and key.startswith(prefix)]
        else:
            owners = [import_module(module_name)]
        for parent in parents:
            owners = [getattr(owner, parent) for owner in owners]
    except (ImportError, AttributeError):
        owners = []
    if places := [_Place(owner, name) for owner in owners if name in vars(owner)]:
        return places
    raise PatchError(f"patch {patch.name}: {target} does not exist in this installation")


def apply_patches(patches: Iterable[Patch]) -> None:
    """A patch is applied whole or not at all. One that is already applied is left as it is."""
    for patch in patches:
        if patch.name in _applied:
            continue
        places = [place for target in patch.targets for place in _places(patch, target)]
        wanted = {(id(place.owner), place.name) for place in places}
        for other, replaced in _applied.items():
            for place, _ in replaced:
                if (id(place.owner), place.name) in wanted:
                    raise PatchError(f"patches {other} and {patch.name} both replace {place.name}")
        make_stand_in = resolve_name(patch.replacement)
        originals = [(place, place.read()) for place in places]
        stand_ins = [
            make_stand_in(place.name if place.owner is sys.modules else original)
            for place, original in originals
        ]
        for place, stand_in in zip(places, stand_ins, strict=True):
            place.write(stand_in)
        _applied[patch.name] = originals


def undo_patches(patches: Iterable[Patch]) -> None:
    """Puts the originals back. A patch that is not applied is passed over."""
    for patch in patches:
        for place, original in _applied.pop(patch.name, ()):
            place.write(original)
