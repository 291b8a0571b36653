"""Finds the classes that `train.callbacks` names."""

from pkgutil import resolve_name

from launcher.errors import UserError, did_you_mean
from launcher.train.callbacks.base import Callback

HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def callback_class(reference: str) -> type[Callback]:
    try:
        found = resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise UserError(f"train.callbacks: cannot load {reference}: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise UserError(f"train.callbacks: {reference} is not a subclass of launcher.Callback.")
    for name in dir(found):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(found, name)):
            hint = did_you_mean(name, HOOKS) or f" The hooks are {', '.join(HOOKS)}."
            raise UserError(f"train.callbacks: {reference}.{name} would never be called.{hint}")
    return found


def defined_hooks(callback: Callback) -> set[str]:
    return {hook for hook in HOOKS if getattr(type(callback), hook) is not getattr(Callback, hook)}
