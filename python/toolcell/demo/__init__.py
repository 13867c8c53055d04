"""The main job on bundled tools, with no set-up."""
