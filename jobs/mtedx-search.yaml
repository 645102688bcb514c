# yaml-language-server: $schema=../docs/job.schema.json
# A search of S3T's axes: one seed each, halved twice, then three seeds for the best three.
# It has not been run at full size.
extends: mtedx-fr-en.yaml
name: mtedx-search
sweep:
  search: optuna
  configurations: 24
  halving: 3
  search_seeds: 1
  space:
    - ../search_spaces/rates.yaml
    - ../search_spaces/vocabularies.yaml
    - ../search_spaces/spec-augment.yaml
