"""How often a real model answers a question right, through Toolcell and by direct calls."""
