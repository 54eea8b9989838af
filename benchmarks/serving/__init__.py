"""Two `vllm serve` engines for each connector, under the same traffic."""
