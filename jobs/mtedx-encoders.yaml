# yaml-language-server: $schema=../docs/job.schema.json
# The same recipe on each Pantagruel encoder. The trials that mtedx-fr-en has finished are reused.
extends: mtedx-fr-en.yaml
name: mtedx-encoders
sweep:
  space: ../search_spaces/pantagruel.yaml
