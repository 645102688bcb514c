# yaml-language-server: $schema=../docs/job.schema.json
# The Sténo that mboshi-translator.yaml starts from. It needs only half of the tower, whose states take 5 GB of disk.
extends: mboshi-steno.yaml
name: mboshi-recogniser
model:
  encoder_layer: [4, 5, 6]
sweep:
  seeds: [1]
