"""What a request may ask for in `kv_transfer_params`. They are client input."""

import difflib
import itertools
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from vllm_kvpool.log import logger


class Controls(BaseModel, frozen=True):
    skip_load: bool | None = None
    skip_save: bool | None = None
    max_offload_tokens: Annotated[int, Field(ge=0)] | None = None

    @property
    def most_saved_tokens(self) -> int | None:
        return 0 if self.skip_save else self.max_offload_tokens


_DEFAULT = Controls()
# Other connectors read the same dictionary, so only a name that is nearly ours can be a mistake.
_KNOWN_NAMES = [*Controls.model_fields, "max_load_tokens"]
_MOST_NAMES_COMPARED = 32


def read_controls(params: dict[str, Any] | None) -> Controls:
    if not params:
        return _DEFAULT
    try:
        controls, problem = Controls.model_validate(params), _misspelling(params)
    except ValidationError as error:
        problem = "{loc[0]}: {msg}".format(**error.errors()[0])
    if problem is None:
        return controls
    # No hook can refuse a request, and each control can only ask for less.
    logger.warning(
        "KV pool: a request leaves the pool alone, for its kv_transfer_params %s.", problem
    )
    return Controls(skip_load=True, skip_save=True)


def _misspelling(params: dict[str, Any]) -> str | None:
    for name in itertools.islice(params, _MOST_NAMES_COMPARED):
        if name not in _KNOWN_NAMES and len(typed := str(name)) < 30:
            for nearest in difflib.get_close_matches(typed.lower(), Controls.model_fields, 1, 0.85):
                return f"{typed!r}, which is nearly {nearest!r}"
    return None
