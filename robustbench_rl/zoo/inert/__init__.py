"""Reading the tensors and plain values in a pickle or a torch file, without running or importing anything."""
