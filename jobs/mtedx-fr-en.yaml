# yaml-language-server: $schema=../docs/job.schema.json
# French to English on m-TEDx, fine-tuning a Pantagruel encoder. A starting point: it has not been run at full size.
name: mtedx-fr-en
data:
  corpus: /data/mtedx/fr-en
model:
  kind: translator
  encoder: PantagrueLLM/speech-large-14K
  vocabulary: 1000
train:
  effective_batch: 128
  max_updates: 12000
  warmup_updates: 1000
  freeze_encoder_updates: 500
  learning_rate: 2e-4
  encoder_learning_rate: 3e-5
  eval_every_updates: 250
cluster:
  workers: 2
sweep:
  seeds: [1, 2, 3]
