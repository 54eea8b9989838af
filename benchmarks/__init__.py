"""Side-by-side measurements on one host. `make bench` runs them all."""
