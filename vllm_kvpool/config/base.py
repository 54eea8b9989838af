"""Validating settings, with errors that say what would be right."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from vllm_kvpool.errors import SetupError


class Settings(BaseModel):
    # Deferred, so that a process builds only the validators that it uses.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(
        cls, options: Mapping[str, Any], source: str = "", read_elsewhere: Iterable[str] = ()
    ) -> Self:
        """Validate `options`, which come from `source`. The error names each bad one."""
        others = set(read_elsewhere)
        try:
            settings = cls.model_validate({k: v for k, v in options.items() if k not in others})
        except ValidationError as error:
            problems = [cls._explain(problem, others) for problem in error.errors()]
        else:
            problems = list(settings._conflicts())
            if not problems:
                return settings
        raise SetupError((source and f"{source}: ") + "; ".join(problems))

    @classmethod
    def _explain(cls, problem: Mapping[str, Any], others: set[str]) -> str:
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            known = [*cls.model_fields, *others]
            (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
            return f"unknown option {name!r} (the nearest is {nearest!r})"
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"].startswith("byte_size"):
            reason = 'expected a size, such as "8GiB"'
        elif problem["type"].startswith("bool"):
            reason = "expected true or false"
        return f"option {cls._as_typed(name, problem['input'])}: {reason}"

    @staticmethod
    def _as_typed(name: str, value: object) -> str:
        return f"{name}={value!r}"

    def _conflicts(self) -> Iterator[str]:
        yield from ()
