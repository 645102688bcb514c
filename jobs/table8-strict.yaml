# yaml-language-server: $schema=../docs/job.schema.json
# Table 8 of the Pantagruel paper, as S3T reads its recipe. It has not been run at full size.
# docs/replication.md lists what still differs.
name: table8-strict
data:
  corpus: /data/mtedx/fr-en
  keep: [overlap]   # the whole official training set
  test:
    - {name: test}                                  # the whole official set
    - {name: lab, min_seconds: 1, max_seconds: 30}  # the clips that S3T scores, reported as lab-1-30s
model:
  kind: translator
  vocabulary: 1000
train:
  effective_batch: 64
  max_updates: 120000
  warmup_updates: 10000
  freeze_encoder_updates: 5000
  learning_rate: 1e-4
  encoder_learning_rate: 3e-5
  encoder_warmup_updates: 5000
  eval_every_updates: 2000
  patience: never
decode:
  beam_size: 5
sweep:
  seeds: [1, 2, 3]
  space: ../search_spaces/pantagruel.yaml
report:
  references:
    - {name: Table 8, score: 17.5, margin: 0.4, where: {model.encoder: PantagrueLLM/speech-base-1K}}
    - {name: Table 8, score: 24.0, margin: 0.4, where: {model.encoder: PantagrueLLM/speech-large-14K}}
    - {name: Table 8, score: 25.2, margin: 0.4, where: {model.encoder: PantagrueLLM/speech-large-114K}}
