"""The layers that all families share, each with its fast routes. They take tensors or `Rows`."""
