- id: toolcell-check
  name: toolcell check
  description: Validate Toolcell policies and their skills, and run their tests.
  entry: toolcell check
  language: python
  files: (^|/)(policies/[^/]+|policy)\.toml$
