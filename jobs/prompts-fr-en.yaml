# yaml-language-server: $schema=../docs/job.schema.json
# A recipe for a very small corpus: 17 minutes of French telephone prompts. docs/benchmarks.md has its scores.
name: prompts-fr-en
data:
  corpus: /data/prompts/fr-en
  keep: [overlap]   # as for those scores
model:
  kind: translator
  encoder_layer: [0, 3, 6, 9, 12]   # a learned mix
  adapter: {layers: 2}
  decoder: {layers: 2, heads: 4, width: 256}
  ctc_weight: 0.3
  vocabulary: 300
train:
  effective_batch: 12
  max_epochs: 40
  learning_rate: 1.5e-3
  schedule: cosine
  freeze_encoder_updates: always
  augment: {time_mask: 0.1, time_mask_seconds: 0.08, frequency_mask: 0.1}
  select_by: chrf                   # BLEU on 53 short sentences is mostly noise
cluster:
  workers: 2
  zero_stage: 1
sweep:
  seeds: [1, 2]
  space:
    model:                          # both at 25 frames a second
      - {encoder: google/embeddinggemma-2}
      - {encoder: openai/whisper-small, adapter: {stack_frames: 2}}
