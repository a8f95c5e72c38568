"""Running jobs side by side, on this machine or a cluster, with their results streamed back as they come."""
