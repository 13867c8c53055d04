"""The processes that parse and run scripts, away from the credentials and the store."""
