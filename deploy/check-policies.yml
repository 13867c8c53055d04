# For a repository that holds policies: save as .github/workflows/check-policies.yml.
name: Check policies

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    env:
      # Put in where you keep Toolcell, and the commit that you deploy.
      SOURCE: git+https://git.example.com/toolcell.git@COMMIT
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with: { persist-credentials: false }
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with: { python-version: "3.13" }
      - run: python -m pip install "$SOURCE"
      # Starts no server and reads no secret, so it also works for pull requests from forks.
      - run: toolcell check policies/*.toml
