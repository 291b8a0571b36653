"""Carries exported variables into `env`, less secrets and what the launcher sets itself."""

import re

from launcher.migrate.draft import Interpolation, Migration, Missing
from launcher.migrate.shell.state import MARK

_SET_FOR_EACH_RANK = re.compile(
    r"(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)"
)
_SECRET_NAME = re.compile(
    r"TOKEN(?!S|IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|APIKEY"
    r"|(^|[-_$])(KEY|PASS|AUTH|PAT|AK|SK)($|[-_])|[-_]PWD$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"://[^/\s]{1,200}@|\b(hf_|sk-|gh[pos]_)\w{16}|[?&](token|key|sig)=")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def escape(text: str) -> str:
    """Keeps OmegaConf from reading `${...}` in a script's text as an interpolation."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def carry_environment(draft: Migration, variables: dict[str, str], words: tuple[str, ...]) -> None:
    secrets = [value for name, value in variables.items() if is_secret(name, value) and value[7:]]
    for name, value in variables.items():
        unknowns = draft.unknowns.within(value)
        sources = [unknown.source for unknown in unknowns]
        if _SET_FOR_EACH_RANK.fullmatch(name):
            draft.report("unneeded", name, "the launcher sets these for each rank")
        elif value.lstrip().startswith("--") and value.split()[0] in words:
            draft.report("unneeded", name, "the flags in it were read")
        elif sources == [f"${name}"] and len(value) == 1:
            draft.report("unneeded", name, "the ranks inherit your environment")
        elif (
            is_secret(name, draft.unknowns.show(value))
            or any(is_secret(source, "") for source in sources if source != "$PWD")
            or any(secret in value for secret in secrets[:100])
        ):
            draft.report(
                "harmless",
                f"export {name}",
                "it may be a secret, and each run saves its config. Export it before you launch",
            )
        elif not unknowns:
            draft.values[f"env.{name}"] = value
        elif all(unknown.kind == "variable" for unknown in unknowns):
            draft.values[f"env.{name}"] = _from_environment(draft, value)
        else:
            draft.values[f"env.{name}"] = Missing(f"was {draft.unknowns.show(value)[:300]}")


def _from_environment(draft: Migration, value: str) -> Interpolation:
    """`/opt/lib:$LD_LIBRARY_PATH` keeps its meaning: the variable is read at launch."""

    def reference(match: re.Match[str]) -> str:
        name = draft.unknowns.show(match[2])[1:]
        return f"{match[1] * 2}${{oc.env:{name},''}}"

    return Interpolation(re.sub(rf"(?<!\\)(\\*)({MARK.pattern})", reference, escape(value)))
