# yaml-language-server: $schema=../docs/job.schema.json
# prompts-steno with the model card's units and head: 30,000 Gemma pieces, with case and punctuation.
# 17 minutes of speech hold few of them. It shows what that costs, and serves the decoding benchmark.
extends: prompts-steno.yaml
name: prompts-steno-pieces
model:
  units: gemma
  vocabulary: 30000
  case_and_punctuation: true
  reader: {text_width: 512}
train:
  max_epochs: 30
  learning_rate: 1e-3
sweep:
  seeds: [1]
