"""Side-by-side measurements on one CUDA host. Run `python -m benchmarks`."""
