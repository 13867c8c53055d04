"""The sandboxes. An engine gets source, limits and a host to call, and knows nothing else."""
