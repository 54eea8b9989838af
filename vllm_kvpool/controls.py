"""What a request may ask for in `kv_transfer_params`. They are client input."""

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


def read_controls(params: dict[str, Any] | None) -> Controls:
    if not params:
        return _DEFAULT
    try:
        return Controls.model_validate(params)
    except ValidationError as error:
        # No hook can refuse a request, and each control can only ask for less.
        problem = error.errors()[0]
        logger.warning(
            "KV pool: a request leaves the pool alone, for its kv_transfer_params.%s: %s.",
            *(problem["loc"][0], problem["msg"]),
        )
        return Controls(skip_load=True, skip_save=True)
