# yaml-language-server: $schema=../docs/job.schema.json
# Sténo on 4 hours of Mboshi. docs/benchmarks.md has its scores. The tower's cached states take 11 GB of disk.
extends: prompts-steno.yaml
name: mboshi-steno
data:
  corpus: /data/mboshi
  language: mdw
  keep: [overlap]   # as for those scores
model:
  input_dropout: 0.1
train:
  effective_batch: 16
  max_epochs: 14
  augment: {speeds: null}
  select_by: wer
