import logging

# Under vLLM's logger, so that its handlers and VLLM_LOGGING_LEVEL apply.
logger = logging.getLogger("vllm.kvpool")
