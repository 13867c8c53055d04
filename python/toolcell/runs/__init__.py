"""A run's state: the `Run` itself, its journal, and the policies that it runs under."""
