"""vLLM 0.32's CPU worker, with two faults mended that it has with or without a connector."""

from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.worker.cpu_worker import CPUWorker

# The override asks for checkpoints in mid-prefill, which the CPU's scan does not return.
del MambaMixer2.get_kv_cache_spec


class Worker(CPUWorker):
    def load_model(self, *arguments, **options):
        """Eager mode skips the warm-up in which a later pipeline stage gets its input buffers."""
        super().load_model(*arguments, **options)
        runner = self.model_runner
        make_buffers = runner.model.make_empty_intermediate_tensors
        runner.intermediate_tensors = make_buffers(
            runner.max_num_tokens, runner.dtype, runner.device
        )
