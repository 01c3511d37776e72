"""What each feature costs. A feature's function starts the cluster that it needs in a folder,
checks what it reads, and yields its figures with their goals. `perf.scenarios` lists them."""
